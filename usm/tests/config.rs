//! What config strings, builders and environments mean.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use usmpool::config::PoolKind::{self, Device, Host, ReadOnlyShared, Shared};
use usmpool::config::{ConfigErrorKind, LimitSize, Percent, PoolParams, parse_size};
use usmpool::{Config, Defaults};
use usmpool_test_support::Alone;

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const G: usize = 1 << 30;

fn ur(text: &str) -> Config {
    Config::parse(text, Defaults::Ur).unwrap_or_else(|error| panic!("{error}"))
}

fn tuned(text: &str) -> Config {
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn each<T>(config: &Config, field: fn(PoolParams) -> T) -> [T; 4] {
    PoolKind::ALL.map(|kind| field(config.params(kind)))
}

fn fields(config: &Config) -> [(usize, usize, usize); 4] {
    each(config, |pool| (pool.max_poolable_size, pool.capacity, pool.slab_min_size))
}

#[test]
fn the_two_sets_of_defaults() {
    let (ur, tuned) = (Config::new(Defaults::Ur), Config::default());
    let shared = [(0, 0, 2 * M), (4 * M, 4, 2 * M)];
    assert_eq!(fields(&ur)[..2], [(2 * M, 4, 64 * K), (4 * M, 4, 64 * K)]);
    assert_eq!(fields(&tuned)[..2], [(usize::MAX, 4, 64 * K); 2]);
    assert_eq!(tuned.params(Device), PoolParams::TUNED);
    for (config, large_blocks) in [(ur, false), (tuned, true)] {
        assert!(config.enabled());
        assert_eq!(config.max_pool_size(), None);
        assert_eq!((config.device_limit(), config.host_limit()), (None, None));
        assert_eq!(fields(&config)[2..], shared);
        assert_eq!(each(&config, |pool| pool.min_bucket_size), [256, 512, 512, 512]);
        assert_eq!(each(&config, |pool| pool.large_blocks), [large_blocks; 4]);
    }
}

#[test]
fn positional_fields() {
    let config = ur("0;96M;8M,2,128K;device:,7;shared:,,1M;host:3M;host:5M");
    assert!(!config.enabled());
    assert_eq!(config.max_pool_size(), Some(96 * M));
    assert_eq!(
        fields(&config),
        [(5 * M, 2, 128 * K), (8 * M, 7, 128 * K), (8 * M, 2, M), (8 * M, 2, 128 * K)]
    );
    assert_eq!(ur("1;0").max_pool_size(), Some(0));
    assert_eq!(ur("1;6442450944").max_pool_size(), Some(6 * G));
    assert_eq!(each(&ur("1;;3M"), |pool| pool.max_poolable_size), [3 * M; 4]);
    assert_eq!(ur("1;host:1M,2K,1M").params(Host).capacity, 2048);
}

#[test]
fn spellings_that_mean_the_same() {
    for (plain, other) in [
        ("1", ""),
        ("1", " ; ;; "),
        ("0", "Off"),
        ("1", "1;unlimited"),
        ("1;;host:8M", "1;host:8M"),
        ("1;;host:8M", "host:8M"),
        ("1;;host:8M;2M", "1;host:8M;;2M"),
        ("1;;host:8M;2M,1", "host:8M;2M,1"),
        ("1;64M;2M", "1;64M;host:8M;2M"),
        ("1;64M;device:vmm=off", "1;device:vmm=off;64M"),
        ("1;;8M,2", ";8M,2"),
        ("1;;8M,2,1M", "1;;8M,2,1M,;"),
        ("1;48M;read_only_shared:1M,2,8K", " 1 ;\t48 MiB ; Read-Only Shared : 1mb , 2 , 8 Ki\r\n"),
        ("1;48M", "\"1;48M\""),
        ("1;48M;vmm=off", "VMM = Off;1;48M"),
        ("1;48M;vmm=off", "1;vmm=false;48M"),
        (
            "1",
            "limit=2G;decay=1s;release_threshold=0;limit=unlimited;decay=auto;release_threshold=off",
        ),
    ] {
        assert_eq!(ur(plain), ur(other), "{other:?}");
    }
}

#[test]
fn sizes() {
    for (text, bytes) in [
        ("0", 0),
        ("007", 7),
        ("100 B", 100),
        ("3kB", 3 * K),
        ("1.5G", 3 * G / 2),
        (".25M", 256 * K),
        ("2.500000000000000000000000000000000000000000000K", 2560),
        ("0.0009765625K", 1),
        ("2TiB", 2048 * G),
        ("Unlimited", usize::MAX),
        ("18446744073709551614", usize::MAX - 1),
    ] {
        assert_eq!(parse_size(text), Ok(bytes), "{text:?}");
    }
}

#[test]
fn keys_set_all_kinds_or_the_one_named() {
    let config = tuned(
        "min_bucket=1K;shared:min_bucket=64;host:vmm=off;large_blocks=off;device:large_blocks=on;\
         release_threshold=1G;decay=1.5min;host:decay=250ms;initial=32M;\
         device:alias=off;max_pending_pinned=2G",
    );
    assert_eq!(each(&config, |pool| pool.alias), [true, false, true, true]);
    assert_eq!(config.params(Host).max_pending_pinned, 2 * G);
    assert_eq!(each(&config, |pool| pool.min_bucket_size), [K, K, 64, K]);
    assert_eq!(each(&config, |pool| pool.vmm), [false, true, true, true]);
    assert_eq!(each(&config, |pool| pool.large_blocks), [false, true, false, false]);
    assert_eq!(each(&config, |pool| pool.release_threshold), [Some(G); 4]);
    assert_eq!(config.params(Host).decay, Some(Duration::from_millis(250)));
    assert_eq!(config.params(Shared).decay, Some(Duration::from_secs(90)));
    assert_eq!(each(&config, |pool| pool.initial), [0, 32 * M, 0, 0]);
}

#[test]
fn limits() {
    let limits = |text| {
        let config = tuned(text);
        [config.host_limit(), config.device_limit()].map(|limit| limit?.bytes(Some(8 * G)))
    };
    assert_eq!(limits("limit=3G"), [Some(3 * G); 2]);
    assert_eq!(limits("host:limit=12.5 %"), [Some(G), None]);
    assert_eq!(limits("limit=3G;device:limit=100%"), [Some(3 * G), Some(8 * G)]);

    let whole = LimitSize::Percent(Percent::new(100.0).unwrap());
    assert_eq!(whole.bytes(Some(usize::MAX)), Some(usize::MAX));
    assert_eq!(whole.bytes(None), None);
    assert_eq!([0.0, -1.0, 100.01, f64::NAN].map(Percent::new), [None; 4]);
}

#[test]
fn initial_is_judged_on_the_final_settings() {
    assert_eq!(ur("initial=1G;large_blocks=on").params(Device).initial, G);
    assert_eq!(tuned("1;1G;limit=1G;initial=1G").params(Device).initial, G);
    assert_eq!(tuned("host:limit=1M;device:limit=1%;initial=1G").params(Device).initial, G);
    assert_eq!(tuned("0;initial=1G;initial=0"), tuned("0"));
}

#[test]
fn errors_give_cause_place_and_fix() {
    use ConfigErrorKind::*;
    // The brackets mark the place.
    for (marked, kind, fix) in [
        ("[128M]", BadEnable, Some("1;128M")),
        ("vmm=off;[8M,2]", BadEnable, Some("vmm=off;1;8M,2")),
        ("[1,128M]", BadEnable, Some("1;128M")),
        ("[01];8M", BadEnable, Some("1;8M")),
        ("[0K,8M]", BadEnable, Some("0;8M")),
        ("[1 128M]", BadEnable, None),
        ("[-1];8M", Negative, Some("1;8M")),
        ("1;device:8M;[64M]", Ambiguous, Some("1;64M;device:8M")),
        (
            ";host:1M;vmm=off;device:8M;[0];decay=1s",
            Ambiguous,
            Some(";0;host:1M;vmm=off;device:8M;decay=1s"),
        ),
        ("'1; 1M,4,64K ; [unlimited] '", Ambiguous, Some("'1; unlimited;1M,4,64K  '")),
        ("device:8M;[64M]", Ambiguous, Some("1;64M;device:8M")),
        ("device:8M;;[64M]", Ambiguous, Some("1;64M;device:8M")),
        ("device:8M;[0]", Ambiguous, Some("0;device:8M")),
        ("1;device:8M;[x]", NotANumber, None),
        ("1;[-8M]", Negative, None),
        ("1;host:[K]", NotANumber, None),
        ("1;[1 000]", NotANumber, None),
        ("1;[0x1000]", NotANumber, None),
        ("1;[1.2.3M]", NotANumber, None),
        ("limit=[]", NotANumber, None),
        ("limit=[1,5G]", NotANumber, None),
        ("1;[16777216T]", TooLarge, None),
        ("1;[18446744073709551616]", TooLarge, None),
        ("decay=[999999999min]", TooLarge, None),
        ("1;[4.000]", MissingUnit, None),
        ("1;[1.2G]", Inexact, Some("1;1229M")),
        ("1;host:1M,[2.5]", Inexact, None),
        ("1;8 [Q]", BadUnit, None),
        ("1;50[%]", BadUnit, None),
        ("1;host:1M,[128K]", BadUnit, Some("1;host:1M,,128K")),
        ("1;host:1M,2,[unlimited]", OutOfRange, None),
        ("1;shared:1M,2,1M,[8]", TooManyFields, Some("1;shared:1M,2,1M")),
        ("1;[hots]:1M", UnknownKind, Some("1;host:1M")),
        ("1;[read_only]:1M", UnknownKind, Some("1;read_only_shared:1M")),
        ("1;[gerät]:1M", UnknownKind, None),
        ("[vmm]:off", UnknownKind, Some("vmm=off")),
        ("[limt]=1G", UnknownKey, Some("limit=1G")),
        ("1;[device]=1M", UnknownKey, Some("1;device:1M")),
        ("vmm=off[, ]limit=1G", MissingSeparator, Some("vmm=off;limit=1G")),
        ("1;host:1M[,]device:2M", MissingSeparator, Some("1;host:1M;device:2M")),
        ("vmm=[maybe]", BadSwitch, None),
        ("min_bucket=[384]", NotPowerOfTwo, Some("min_bucket=512")),
        ("decay=[30]", MissingUnit, Some("decay=30s")),
        ("decay=2[m]", BadUnit, None),
        ("decay=[0.5ms]", Inexact, Some("decay=1ms")),
        ("limit=[0]", OutOfRange, Some("limit=unlimited")),
        ("limit=[101%]", OutOfRange, None),
        ("limit=[33.333%]", Inexact, Some("limit=33.34%")),
        ("[shared:limit=1G]", SharedLimit, Some("device:limit=1G")),
        ("initial=[unlimited]", OutOfRange, None),
        ("0;[initial=1M]", Conflict, None),
        ("[shared:initial=1M]", Conflict, None),
        ("[initial=1M];large_blocks=off", Conflict, None),
        ("1;1M;[initial=2M]", Conflict, None),
        ("[host:initial=2M];host:limit=1M", Conflict, None),
        ("limit=3M;[initial=2M];read_only_shared:initial=2M", Conflict, None),
    ] {
        let error = marked.replace(['[', ']'], "").parse::<Config>().expect_err(marked);
        let place = marked.find('[').unwrap()..marked.find(']').unwrap() - 1;
        assert_eq!((error.kind(), error.range()), (kind, place), "{marked}");
        assert_eq!(error.suggestion().as_deref(), fix, "{marked}");
        if let Some(fix) = fix {
            tuned(fix);
        }
    }
}

#[test]
fn the_message_points_at_the_place() {
    assert_eq!(
        "1;\u{a0}8M;\tsharde:1M".parse::<Config>().unwrap_err().to_string(),
        "invalid config at position 8: unknown kind `sharde`; \
         the kinds are host, device, shared, read_only_shared\n  \
         1;\u{a0}8M; sharde:1M\n         ^^^^^^\n  \
         did you mean `1;\u{a0}8M; shared:1M`?"
    );
}

#[test]
fn display_is_complete_and_short() {
    assert_eq!(
        tuned("1;1.5G;vmm=off;host:decay=120s;limit=87.5%;initial=1M").to_string(),
        "1;1536M;host:unlimited,4,64K;device:unlimited,4,64K;shared:0,0,2M;\
         read_only_shared:4M,4,2M;large_blocks=on;vmm=off;host:decay=2min;device:initial=1M;\
         limit=87.5%"
    );
}

#[test]
fn the_builder_reaches_every_setting() {
    let built = Config::builder(Defaults::Ur)
        .initial(Host, M)
        .max_pool_size(G)
        .max_poolable_size(Shared, 8 * K)
        .capacity(Shared, 9)
        .slab_min_size(Shared, M)
        .min_bucket_size(ReadOnlyShared, 64)
        .large_blocks(Host, true)
        .vmm(Device, false)
        .release_threshold(Device, 2 * M)
        .decay(Host, Duration::from_secs(3))
        .device_limit(LimitSize::Percent(Percent::new(50.0).unwrap()))
        .host_limit(LimitSize::Bytes(G))
        .build();
    let parsed = ur("1;1G;shared:8K,9,1M;read_only_shared:min_bucket=64;host:large_blocks=on;\
         device:vmm=off;host:initial=1M;device:release_threshold=2M;host:decay=3s;\
         device:limit=50%;host:limit=1G");
    assert_eq!(built, Ok(parsed));
    let lifted = Config::builder(Defaults::Ur).max_pool_size(8 * M).max_pool_size(None);
    assert_eq!(lifted.enabled(false).build(), Ok(ur("0")));
}

#[test]
fn the_builder_refuses_what_the_parser_does() {
    let builder = || Config::builder(Defaults::Ur);
    for (builder, kind) in [
        (builder().min_bucket_size(Host, 0), ConfigErrorKind::NotPowerOfTwo),
        (builder().slab_min_size(Host, usize::MAX), ConfigErrorKind::OutOfRange),
        (builder().host_limit(LimitSize::Bytes(0)), ConfigErrorKind::OutOfRange),
        (builder().decay(Host, Duration::from_micros(1500)), ConfigErrorKind::Inexact),
        (builder().decay(Host, Duration::MAX), ConfigErrorKind::TooLarge),
        (builder().initial(Device, M), ConfigErrorKind::Conflict),
    ] {
        assert_eq!(builder.build().unwrap_err().kind(), kind);
    }
}

const OWN: &str = "USMPOOL_CONFIG";
const UR: &str = "UR_L0_USM_ALLOCATOR";
const SYCL: &str = "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR";

/// A process that has only these of the three variables.
fn environment(variables: &[(&str, &str)]) -> Alone {
    Alone::new().prepare(|command| {
        command.env_remove(OWN).env_remove(UR).env_remove(SYCL).envs(variables.iter().copied());
    })
}

#[test]
fn the_first_variable_that_is_set_counts() {
    let gives = |variables: &[_], config| {
        environment(variables).run(|| assert_eq!(Config::from_env(), Ok(config)));
    };
    gives(&[], Config::default());
    gives(&[(OWN, "1;1M"), (UR, "bad"), (SYCL, "bad")], tuned("1;1M"));
    gives(&[(OWN, " "), (UR, "1;2M"), (SYCL, "bad")], ur("1;2M"));
    gives(&[(SYCL, "1;3M")], ur("1;3M"));
}

#[test]
fn a_bad_variable_is_named_and_not_skipped() {
    environment(&[(UR, "1;x"), (SYCL, "1")]).run(|| {
        let error = Config::from_env().unwrap_err();
        assert_eq!(error.variable(), Some(UR));
        let start = "invalid UR_L0_USM_ALLOCATOR at position 3";
        assert!(error.to_string().starts_with(start), "{error}");
    });
}

#[test]
fn a_variable_that_is_not_utf8_is_an_error() {
    environment(&[]).env(OWN, OsStr::from_bytes(b"1;8\xff")).run(|| {
        let error = Config::from_env().unwrap_err();
        assert_eq!((error.variable(), error.kind()), (Some(OWN), ConfigErrorKind::BadUnit));
    });
}
