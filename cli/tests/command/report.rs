//! `usmpool report`: the data in its page. `make test-report` runs the page in a browser.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{fails, json_of, number, piped, succeeds, usmpool};

const MIB: u64 = 1 << 20;

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

fn data_in(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"<script id="data" type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

fn data(trace: &str, args: &[&str]) -> Value {
    data_in(&succeeds(piped("report", trace, args).args(["-o", "-"])))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The bytes of a config's map that are in `state`, or in any.
fn mapped(config: &Value, state: Option<&str>) -> u64 {
    let cells = list(&config["peak"]["pools"]).iter().flat_map(|pool| list(&pool["cells"]));
    let parts = cells.flat_map(list).filter(|part| state.is_none_or(|state| part[0] == state));
    parts.map(|part| part[1].as_u64().unwrap()).sum()
}

#[test]
fn the_page_agrees_with_a_replay_of_each_config() {
    let trace = "op,id,size\na,1,1048576\na,2,1048576\na,3,1000\nf,1,\na,4,5242880\nf,4,\nf,2,\n";
    let page = data(trace, &["--defaults", "tuned,ur", "--config", "1", "--config", "0"]);
    assert_eq!((number(&page, "events"), number(&page, "peak_live")), (7, 6 * MIB + 1000));
    let sizes = list(&page["sizes"]);
    assert_eq!(sizes[0], json!([1024, 1, 1000]));
    assert_eq!(
        sizes[10..],
        [
            json!([MIB, 2, MIB]),
            json!([2 * MIB, 0, 0]),
            json!([4 * MIB, 0, 0]),
            json!([8 * MIB, 1, 5 * MIB])
        ]
    );

    let configs = list(&page["configs"]);
    let names = configs.iter().map(|config| config["name"].as_str().unwrap());
    assert_eq!(Vec::from_iter(names), ["tuned defaults", "0 on tuned", "ur defaults", "0 on ur"]);
    for config in configs {
        let args = ["--backend", "sim", "--config", config["string"].as_str().unwrap()];
        let replay = json_of(&mut piped("replay", trace, &args));
        assert_eq!(config["calls"], replay["provider_calls"]);
        assert_eq!(config["peak_reserved"], replay["peak_reserved_bytes"]);
        assert_eq!(mapped(config, None), number(config, "peak_reserved"), "{config}");
        assert_eq!(
            (&config["peak"]["events"], &config["peak"]["live"]),
            (&json!(5), &page["peak_live"])
        );
    }
    // The freed block keeps its slab under Unified Runtime's rules, and the small one has its own.
    let ur = ["live", "idle"].map(|state| mapped(&configs[2], Some(state)));
    assert_eq!(ur, [6 * MIB + 1024, MIB]);
}

#[test]
fn the_page_stays_small_and_keeps_a_peak_of_one_event() {
    let (mut trace, path) = (String::from("op,id,size\n"), scratch("checkered.csv"));
    (0..40_000).for_each(|id| writeln!(trace, "a,{id},512").unwrap());
    (0..40_000).step_by(2).for_each(|id| writeln!(trace, "f,{id},").unwrap());
    fs::write(&path, trace + "a,0,30000000\nf,0,\nf,1,\n").unwrap();
    let page = succeeds(usmpool(&["report", "-o", "-"]).arg(path));
    assert!(page.len() < 150_000, "{}", page.len());

    let config = &data_in(&page)["configs"][0];
    let highest = list(&config["samples"]).iter().map(|sample| sample[2].as_u64().unwrap()).max();
    assert_eq!(highest, Some(30_000_000 + 20_000 * 512));
    assert_eq!(mapped(config, None), number(config, "peak_reserved"));
}

#[test]
fn running_out_of_memory_is_shown_and_the_other_configs_go_on() {
    let trace = "op,id,size\na,1,4194304\na,2,4194304\na,3,4194304\nf,1,\n";
    let page = data(trace, &["--config", "limit=9M", "--config", "1"]);
    let [limited, free] = list(&page["configs"]) else { panic!("{page}") };
    assert!(limited["failure"].as_str().unwrap().starts_with("line 4: id 3: "), "{limited}");
    assert_eq!((number(&limited["peak"], "events"), mapped(limited, Some("live"))), (2, 8 * MIB));
    assert_eq!((&free["failure"], list(&free["samples"]).len()), (&Value::Null, 4));
}

#[test]
fn a_name_cannot_end_the_data_or_tell_its_folder() {
    let name = "<!--<script>\"'&{data}.csv";
    fs::write(scratch(name), "op,id,size\na,1,8\n").unwrap();
    let page = succeeds(usmpool(&["report", "-o", "-"]).arg(scratch(name)));
    assert_eq!(data_in(&page)["trace"], name);
    assert!(!page.contains("<!--") && !page.contains(env!("CARGO_TARGET_TMPDIR")));
}

#[test]
fn a_failure_leaves_the_files_as_they_were() {
    let (trace, page) = (scratch("kept.csv"), scratch("kept.html"));
    let report = |output: &Path| {
        let mut command = usmpool(&["report"]);
        command.arg(&trace).arg("-o").arg(output);
        command
    };
    fs::write(&trace, "op,id,size\na,1,8\n").unwrap();
    assert!(succeeds(&mut report(&page)).starts_with("tuned defaults: peak reserved "));
    let written = fs::read(&page).unwrap();

    assert!(fails(&mut report(&scratch("no/such.html")), 1).contains("cannot write"));
    assert!(fails(report(&page).args(["--config", "1"].repeat(7)), 1).contains("up to 6"));
    assert!(fails(report(&page).args(["--config", "limit=9%"]), 1).contains("--backend"));
    fs::write(&trace, "op,id,size\na,1,8\na,1,8\n").unwrap();
    assert!(fails(&mut report(&page), 1).contains("line 3"));
    assert_eq!(fs::read(&page).unwrap(), written);
}
