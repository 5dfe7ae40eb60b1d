//! `usmpool tune`. Each figure that it gives is checked by a replay of its string.

use std::fmt::Write;

use serde_json::Value;

use crate::{fails, json_of, number, piped, succeeds};

const MIB: u64 = 1 << 20;
const TRIALS: [&str; 2] = ["--trials", "48"];

/// Phases of two sizes, so that keeping the blocks of both takes more memory and fewer calls.
fn phases() -> String {
    let mut trace = String::from("op,id,size\n");
    for size in [6 * MIB, 9 * MIB, 3000].repeat(8) {
        (0..6).for_each(|id| writeln!(trace, "a,{id},{size}").unwrap());
        (0..6).for_each(|id| writeln!(trace, "f,{id},").unwrap());
    }
    trace
}

fn tune(trace: &str, args: &[&str]) -> Value {
    json_of(piped("tune", trace, &TRIALS).args(args))
}

fn cost(trial: &Value) -> (u64, u64) {
    (number(trial, "peak_reserved_bytes"), number(trial, "driver_calls"))
}

fn trade_off(tuning: &Value) -> &[Value] {
    tuning["trade_off"].as_array().unwrap()
}

fn string(trial: &Value) -> &str {
    trial["config"].as_str().unwrap()
}

#[test]
fn each_line_of_the_trade_off_is_what_its_string_gives() {
    for defaults in ["tuned", "ur"] {
        let tuning = tune(&phases(), &["--defaults", defaults]);
        let trials = trade_off(&tuning);
        assert!(trials.len() > 1 && trials.contains(&tuning["choice"]), "{tuning}");
        let costs: Vec<_> = trials.iter().map(cost).collect();
        assert!(costs.is_sorted_by(|one, next| one.0 < next.0 && one.1 > next.1), "{costs:?}");
        for trial in trials.iter().chain([&tuning["defaults"]]) {
            let args = ["--backend", "sim", "--defaults", defaults, "--config", string(trial)];
            let replay = json_of(&mut piped("replay", phases(), &args));
            for key in ["peak_reserved_bytes", "provider_calls"] {
                assert_eq!(replay[key], trial[key], "{trial}");
            }
        }
        assert_eq!(tuning, tune(&phases(), &["--defaults", defaults]), "a search repeats");
    }
}

#[test]
fn it_finds_that_large_blocks_should_be_pooled() {
    let trace = "op,id,size\n".to_owned() + &"a,1,8388608\nf,1,\n".repeat(100);
    let tuning = tune(&trace, &["--defaults", "ur"]);
    assert_eq!([&tuning["defaults"], &tuning["choice"]].map(cost), [(8 * MIB, 200), (8 * MIB, 1)]);

    let text = succeeds(piped("tune", trace, &TRIALS).args(["--defaults", "ur"]));
    let line = format!("export UR_L0_USM_ALLOCATOR='{}'\n", string(&tuning["choice"]));
    assert!(text.ends_with(&line), "{text}");
}

/// Unified Runtime takes its fields by position, and knows only whole numbers with K, M or G.
#[test]
fn strings_for_unified_runtime_keep_to_its_grammar() {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
    let is_size = |text: &str| is_number(text.strip_suffix(['K', 'M', 'G']).unwrap_or(text));
    let mut trace = String::from("op,id,size,kind\n");
    let kinds = ["host", "device", "shared", "read_only_shared"];
    for (round, kind) in (1..=12).zip(kinds.into_iter().cycle()) {
        let size = round * 3 * MIB;
        write!(trace, "{}", format!("a,0,{size},{kind}\nf,0,,\n").repeat(3)).unwrap();
    }
    for (flags, clause_count) in [(&[][..], 3), (&["--pool-shared", "--limit", "1T"], 4)] {
        for trial in trade_off(&tune(&trace, &[&["--defaults", "ur"], flags].concat())) {
            let fields: Vec<_> = string(trial).split(';').collect();
            let ["1", idle, clauses @ ..] = &fields[..] else { panic!("{trial}") };
            assert!((idle.is_empty() || is_size(idle)) && clauses.len() == clause_count, "{trial}");
            for clause in clauses {
                let parts: Vec<_> = clause.split([':', ',']).collect();
                let [kind, poolable, capacity, slab] = parts[..] else { panic!("{trial}") };
                assert!(kinds.contains(&kind) && (kind != "shared" || clause_count == 4));
                assert!(is_size(poolable) && is_number(capacity) && is_size(slab), "{trial}");
            }
        }
    }
}

#[test]
fn a_limit_holds_for_every_line_and_buys_fewer_calls_as_it_grows() {
    for defaults in ["tuned", "ur"] {
        let [tight, wide] = [56, 200].map(|limit| {
            let tuning =
                tune(&phases(), &["--defaults", defaults, "--limit", &format!("{limit}M")]);
            assert!(
                trade_off(&tuning).iter().all(|trial| cost(trial).0 <= limit * MIB),
                "{tuning}"
            );
            assert_eq!(trade_off(&tuning).last(), Some(&tuning["choice"]));
            assert_eq!(string(&tuning["choice"]).contains("limit="), defaults == "tuned");
            cost(&tuning["choice"]).1
        });
        assert!(wide < tight, "{wide} and {tight}");
    }
}

#[test]
fn what_cannot_be_tuned_is_explained() {
    let error = |trace: &str, args: &[&str], code| fails(&mut piped("tune", trace, args), code);
    let too_small = error(&phases(), &["--limit", "50M"], 1);
    assert!(too_small.contains("the live blocks alone take 54 MiB"), "{too_small}");
    assert!(error(&phases(), &["--limit", "5Q"], 2).contains("5Q"));
    assert!(error("op,id,size\n", &[], 1).contains("the trace allocates nothing"));
    assert!(error("op,id,size\na,1,8\nf,2,\n", &[], 1).contains("line 3"));
    let absurd = error(&format!("op,id,size\na,1,{}\n", 1_u64 << 45), &TRIALS, 1);
    assert!(absurd.contains("each ran out of memory"), "{absurd}");
}
