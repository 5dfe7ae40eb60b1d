//! `usmpool kit`, on the simulated CUDA driver.

#![cfg(feature = "cuda")]

use std::fs;

use serde_json::Value;
use usmpool_tests::{Driver, Sandbox, Vendor};

use crate::usmpool;

/// The exit code, the JSON and the text.
fn kit(driver: Driver, seconds: &str) -> (Option<i32>, Value, String) {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("short.csv");
    fs::write(&trace, "op,id,size\na,1,1\na,2,9000001\nf,1,\nsync,,\na,3,70000\nf,2,\n").unwrap();
    let mut command = usmpool(&["kit", "--backend", "cuda", "--seconds", seconds, "-o"]);
    let output = Sandbox::new([driver]).output(command.args([folder.path(), &trace]));
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    (
        output.status.code(),
        serde_json::from_str(&read("results.json")).unwrap(),
        read("results.txt"),
    )
}

fn results(report: &Value) -> Vec<&str> {
    report["steps"].as_array().unwrap().iter().map(|it| it["result"].as_str().unwrap()).collect()
}

#[test]
fn every_step_runs_and_the_results_are_marked_as_simulated() {
    let (code, report, text) = kit(Vendor::Cuda.driver(), "570");
    assert_eq!((code, results(&report)), (Some(0), vec!["passed"; 6]), "{text}");
    assert!(report["simulated"] == true && text.starts_with("SIMULATED"), "{text}");
    assert_eq!(report["driver_version"], "13.0");
    let [costs, verified, pool] = [1, 2, 3].map(|at| &report["steps"][at]["data"]);
    assert!(costs["granularity"] == 2 << 20 && costs.to_string().contains("map_alias"), "{costs}");
    for call in ["write", "prefetch", "queue_copy", "synchronize_device", "memory_usage"] {
        assert!(costs.to_string().contains(&format!("\"{call}\"")), "{costs}");
    }
    assert_eq!(verified["samples"], 1 + 6 + 2);
    assert_eq!(pool["peak_taken_bytes"], pool["peak_reserved_bytes"]);
}

#[test]
fn it_goes_on_past_a_step_that_fails_or_that_the_driver_lacks() {
    let driver = Vendor::Cuda.driver().set("pools", 0).command("fail cuMemcpyAsync 1 4 999");
    let (code, report, text) = kit(driver, "570");
    let expected = vec!["failed", "failed", "failed", "passed", "skipped", "passed"];
    assert_eq!((code, results(&report)), (Some(1), expected), "{text}");
    assert!(report["steps"][1]["data"]["calls"].to_string().contains("release"), "{text}");
}

#[test]
fn a_step_that_hangs_is_stopped() {
    let (code, report, text) = kit(Vendor::Cuda.driver().command("stall all"), "1");
    assert_eq!((code, results(&report).len()), (Some(1), 6), "{text}");
    assert!(report["steps"][0]["detail"].as_str().unwrap().contains("stopped"), "{text}");
}

#[test]
fn host_memory_does_not_stand_in_for_a_driver_that_fails_to_start() {
    let folder = tempfile::tempdir().unwrap();
    let sandbox = Sandbox::new([Vendor::Cuda.driver().command("fail cuInit 1 100 999")]);
    let listing = sandbox.output(&mut usmpool(&["devices", "--json"])).stdout;
    // The machine may have a real one of another vendor.
    if String::from_utf8_lossy(&listing).replace(' ', "").contains("\"accelerator\":true") {
        return;
    }
    let output = sandbox.output(usmpool(&["kit", "-o"]).arg(folder.path()));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains("no accelerator") && stderr.contains("cuInit"), "{stderr}");
}
