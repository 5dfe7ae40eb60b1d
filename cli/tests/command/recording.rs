//! The command, run where a program has just been recorded.

use std::{env, fs};

use usmpool::replay::Replay;
use usmpool::trace::TraceReader;
use usmpool::{Context, Memory};
use usmpool_tests::Sandbox;

use crate::{json, number, succeeds, usmpool};

#[test]
fn a_recording_replays_as_the_program_ran() {
    Sandbox::new([]).run(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.csv");
        // SAFETY: the process's only other thread waits for this test.
        unsafe { env::set_var("USMPOOL_TRACE", &path) };
        let rows =
            "op,id,size,stream,kind,alignment\na,7,3000000,1,,\na,8,100,,host,4096\nf,7,,1,,\n";
        let (context, trace) = (Context::open("sim").unwrap(), TraceReader::new(rows.as_bytes()));
        let ran =
            Replay::new(context.default_pool(), Memory::device(0)).run(trace.unwrap()).unwrap();
        let recording = fs::read_to_string(&path).unwrap();
        assert!(
            recording.contains("a,1,3000000,0x") && recording.contains("a,2,100,,host,0,4096,")
        );

        let again = json(&["replay", path.to_str().unwrap(), "--backend=sim"]);
        assert_eq!(
            ["allocations", "peak_live_bytes", "peak_reserved_bytes"]
                .map(|key| number(&again, key)),
            [2, ran.peak_live_bytes as u64, ran.stats.peak_reserved as u64]
        );
    });
}

#[test]
fn no_subcommand_records() {
    let folder = tempfile::tempdir().unwrap();
    let recording = "op,id,size,stream,kind,device,alignment,time_ns\na,1,100,,device,0,0,5\n";
    fs::write(folder.path().join("run.csv"), recording).unwrap();
    for args in [
        &["replay", "run.csv", "--backend=sim"][..],
        &["report", "run.csv", "-o", "-"],
        &["tune", "run.csv", "--trials=4"],
        // On this back end it starts a second process.
        &["selftest", "--backend=system"],
        &["devices"],
    ] {
        succeeds(usmpool(args).current_dir(&folder).env("USMPOOL_TRACE", "run.csv"));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "{args:?}");
        assert_eq!(fs::read_to_string(folder.path().join("run.csv")).unwrap(), recording);
    }
}
