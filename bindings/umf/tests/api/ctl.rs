//! `umfCtl*`, `UMF_CONF` and `UMF_CONF_FILE`.

use std::ptr::null_mut;

use usmpool_test_support::Alone;

use crate::c::*;
use crate::mock::Mock;
use crate::{KIB, MIB, with_environment};

#[test]
fn every_provider_has_statistics_and_its_own_nodes_come_first() {
    let mock = Mock::new();
    let provider = mock.provider();
    let node = |name: &str| read(&format!("umf.provider.by_handle.{{}}.{name}"), provider);
    let stats = || ["stats.allocated_memory", "stats.peak_memory"].map(node);
    let pool = Pool::proxy(provider);
    pool.alloc(1000).unwrap();
    pool.cycle(MIB);
    assert_eq!(stats(), [Ok(1000), Ok(MIB + 1000)]);
    let reset = c"umf.provider.by_handle.{}.stats.peak_memory.reset";
    ok(unsafe { umfCtlExec(reset.as_ptr(), null_mut(), 0, provider) });
    assert_eq!(stats(), [Ok(1000); 2]);
    assert_eq!(["own", "stats"].map(node), [Ok(0), Err(INVALID_CTL_PATH)]);
}

#[test]
fn providers_get_post_initialize_from_version_1_1_on() {
    for (minor, expected) in [(0, vec![]), (1, vec![("post_initialize".to_owned(), 1, 2)])] {
        let mock = Mock::new();
        new_provider(crate::mock::table(minor).as_ptr(), std::ptr::from_ref(mock) as usize);
        assert_eq!(mock.state().queries, expected);
    }
}

#[test]
fn a_disjoint_pool_counts_by_bucket() {
    let params = disjoint_params(c"counted");
    ok(unsafe { umfDisjointPoolParamsSetTrace(params, 2) });
    let pool =
        Pool::new(unsafe { umfDisjointPoolOps() }, Mock::new().provider(), params, 0).unwrap();
    pool.alloc(100).unwrap();
    pool.alloc(3 * MIB).unwrap();
    (0..3).for_each(|_| pool.cycle(MIB));
    for (node, expected) in [
        ("stats.alloc_count", 2),
        ("stats.used_memory", 128),
        ("stats.reserved_memory", MIB + 64 * KIB),
        ("stats.alloc_num", 4),
        ("stats.alloc_pool_num", 2),
        ("stats.free_num", 3),
        ("stats.curr_slabs_in_use", 1),
        ("stats.curr_slabs_in_pool", 1),
        ("stats.max_slabs_in_use", 2),
        ("buckets.count", 50),
        ("buckets.1.size", 128),
        ("buckets.1.stats.alloc_num", 1),
        ("buckets.27.size", MIB),
        ("buckets.27.stats.max_slabs_in_pool", 1),
    ] {
        assert_eq!(pool.read(node), Ok(expected), "{node}");
    }
    assert_eq!(pool.read("buckets.50.size"), Err(INVALID_ARGUMENT));
}

#[test]
fn pools_are_found_by_name_and_index() {
    let pools = [(); 2].map(|()| Pool::named(Mock::new().provider(), c"twin").unwrap());
    pools[1].alloc(1).unwrap();
    assert_eq!(read("umf.pool.by_name.{}.count", c"twin".as_ptr() as usize), Ok(2));
    let by_index = |index| read("umf.pool.by_name.twin.{}.stats.alloc_count", index);
    assert_eq!([0, 1, 2].map(by_index), [Ok(0), Ok(1), Err(INVALID_ARGUMENT)]);
    assert_eq!(read("umf.pool.by_name.twin.stats.alloc_count", 0), Err(INVALID_ARGUMENT));
    pools[0].destroy();
    assert_eq!(read("umf.pool.by_name.twin.stats.alloc_count", 0), Ok(1));
}

#[test]
fn malformed_queries_are_errors() {
    let pool = Pool::disjoint(Mock::new().provider());
    for path in [
        "",
        "umf",
        "umf.",
        "pool.by_handle.{}.a",
        "umf.pool.by_handle.{}",
        "umf.pool.by_handle.{}.buckets",
    ] {
        assert_eq!(read(path, pool.0), Err(INVALID_CTL_PATH), "{path}");
    }
    for (path, handle) in [("umf.pool.by_handle.{}.a", 0), ("umf.pool.by_handle.16.a", pool.0)] {
        assert_eq!(read(path, handle), Err(INVALID_ARGUMENT), "{path}");
    }
    let path = c"umf.pool.by_handle.{}.params.capacity".as_ptr();
    assert_eq!(get(|out| unsafe { umfCtlGet(path, out.cast(), 4, pool.0) }), Err(INVALID_ARGUMENT));
    assert_eq!(
        get(|value| unsafe { umfCtlSet(path, value.cast(), 8, pool.0) }),
        Err(NOT_SUPPORTED)
    );
}

#[test]
fn defaults_come_from_the_variable_the_file_and_the_program_in_that_order() {
    let conf = "umf.logger.level=0;rubbish;umf.provider.default.mock.own=3;\
        umf.pool.default.disjoint.params.capacity=1; umf.pool.default.disjoint.params.slab_min_size=0x2000;\
        umf.pool.default.disjoint.params.min_bucket_size=48";
    with_environment(&[("UMF_CONF", conf)], || {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "# a comment\numf.pool.default.disjoint.params.capacity=2; # more\n")
            .unwrap();
        unsafe { std::env::set_var("UMF_CONF_FILE", file.path()) };
        let mock = Mock::new();
        let provider = mock.provider();
        assert_eq!(mock.state().queries, [("own".into(), 2, 1)]);
        let nodes = ["params.capacity", "params.slab_min_size", "params.min_bucket_size"];
        let params = |pool: Pool| nodes.map(|node| pool.read(node).unwrap());
        assert_eq!(params(Pool::disjoint(provider)), [2, 8 * KIB, 64]);
        assert_eq!(params(Pool::named(provider, c"other").unwrap()), [4, 64 * KIB, 64]);

        let (path, capacity) = (c"umf.pool.default.disjoint.params.capacity", 9_usize);
        ok(unsafe { umfCtlSet(path.as_ptr(), (&raw const capacity).cast(), 8) });
        assert_eq!(read(path.to_str().unwrap(), 0), Ok(9));
        let pool = Pool::disjoint(provider);
        assert_eq!(params(pool), [9, 8 * KIB, 64]);
        assert_eq!(property(pool.alloc(1).unwrap(), BASE_SIZE), Ok(8 * KIB));
    });
}

#[test]
fn the_log_is_silent_until_it_is_asked_for() {
    let errors = |variables: &[(&str, &str)]| {
        let alone =
            variables.iter().fold(Alone::new(), |alone, (name, value)| alone.env(name, value));
        let output = alone.output(|| assert!(provider_alloc(os_provider(), 1 << 60).is_err()));
        output.map(|it| String::from_utf8(it.stderr).unwrap())
    };
    let cases = [
        &[][..],
        &[("UMF_LOG", "level:fatal;output:stderr")],
        &[("UMF_LOG", "level:error")],
        &[("UMF_CONF", "umf.logger.output=stderr;umf.logger.level=1;umf.logger.pid=1")],
    ];
    let [Some(unasked), Some(fatal), Some(error), Some(info)] = cases.map(errors) else { return };
    assert_eq!([unasked, fatal], [""; 2]);
    assert!(error.starts_with("[ERROR UMF] OS: out of memory: mmap"), "{error}");
    assert!(
        error.ends_with("ProviderAlloc: UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC\n"),
        "{error}"
    );
    assert!(
        info.starts_with("[PID:") && info.contains("INFO  UMF] created the provider OS"),
        "{info}"
    );
}

#[test]
fn the_log_is_appended_to_a_file_with_the_time() {
    with_environment(&[], || {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "before\n").unwrap();
        let options = format!("output:file,{};timestamp:yes", file.path().display());
        unsafe { std::env::set_var("UMF_LOG", options) };
        assert_eq!(read("nonsense", 0), Err(INVALID_CTL_PATH));
        ok(unsafe { umfCtlSet(c"umf.logger.output".as_ptr(), c"/dev/null".as_ptr().cast(), 10) });
        assert_eq!(read("nonsense", 0), Err(INVALID_CTL_PATH));
        let text = std::fs::read_to_string(&file).unwrap().replace(char::is_numeric, "0");
        assert!(text.starts_with("before\n[0000-00-00T00:00:00 ERROR UMF] "), "{text}");
        assert_eq!(text.lines().count(), 2);
    });
}
