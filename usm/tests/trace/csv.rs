//! What the trace reader makes of text, good and bad.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::{collection, sample};
use usmpool::trace::Op::{Alloc, Free};
use usmpool::trace::{Event, TraceError, TraceErrorKind, TraceReader};

use crate::{MAX_TITLE_LINES, repeatable_cases};

fn read(text: impl AsRef<[u8]>) -> Result<Vec<Event>, TraceError> {
    crate::read(text.as_ref())
}

#[test]
fn events_carry_slot_size_stream_and_line() {
    let text = "op,id,size,stream\na,50,8,0x1F\n\na,0xff,9,\nf,50,,7\na,50,10\nf,255\n";
    let events = read(text).unwrap();
    assert_eq!(
        Vec::from_iter(events.iter().map(|e| (e.op, e.id, e.slot, e.size, e.stream, e.line))),
        [
            (Alloc, 50, 0, 8, Some(31), 2),
            (Alloc, 255, 1, 9, None, 4),
            (Free, 50, 0, 8, Some(7), 5),
            (Alloc, 50, 0, 10, None, 6),
            (Free, 255, 1, 9, None, 7),
        ]
    );
    assert_eq!(read("op,id,size").unwrap(), []);
}

#[test]
fn files_as_people_save_them() {
    for (text, last_line) in [
        (&b"op,id,size\na,1,4096\nf,1,"[..], 3),
        (b"\xef\xbb\xbfop,id,size\r\na,1,4096\r\nf,1,\r\n\x1a", 3),
        (b"op,id,size\ra,1,4096\r\rf,1,\r", 4),
        (b"sep=;\nop;id;size\na;1;4096,00\n;;\nf;1;\n", 5),
        (b"op\tid\tsize\na\t1\t4096\nf\t1\t\n", 3),
        (b"\"op\", \"id\", \"size\"\n\"a\", \"1\" , \"4,096\"\n\"f\", \"1\", \"\"\n", 3),
        (b"Size (bytes) , ID , Op\n 4096\xc2\xa0, 1 , Allocate\n , 1 , FREE\n", 3),
        (b",op,id,size\n0,a,1,4096.0\n1,f,1,NaN\n", 3),
        (b"tag,op,id,size\n#1,a,1,4096\n# a note, \"open\n#2,f,1,4096\n", 4),
        (b"op,note,id,size\na,\"x, \"\"y\"\"\r\nf,,1,\",1,4096\nf,5\" caf\xe9,1,0\n", 4),
        (b"\"Run 7\nid,size\n,,\n\nop,id,size,,\na,1,4096,,,\nf,1,,,\n", 7),
        (b"```csv\nop,id,size\na,1,4096\nf,1,\n```\n", 4),
        (b"# op,id,size\na,1,4096\n# op,id,size\nf,1,\n", 4),
        (b"op,id,size\na,1,4096\n \xef\xbb\xbf\nf,1,\n", 4),
        (b"op,id,size\na,1,4096\n\xef\xbb\xbfID;OP;SIZE\n1;f;\n", 4),
    ] {
        let shown = text.escape_ascii();
        let events = read(text).unwrap_or_else(|error| panic!("{shown}: {error}"));
        let meaning = Vec::from_iter(events.iter().map(|event| (event.op, event.id, event.size)));
        assert_eq!(meaning, [(Alloc, 1, 4096), (Free, 1, 4096)], "{shown}");
        assert_eq!(events[1].line, last_line, "{shown}");
    }
}

#[test]
fn numbers_are_read_only_where_they_are_plain() {
    let id = |text| read(format!("op;id;size\na;{text};1")).map(|events| events[0].id);
    for (text, value) in [
        ("18446744073709551615", u64::MAX),
        ("+0012", 12),
        ("2000.000", 2000),
        ("1.200.000", 1_200_000),
        ("1,200,000.00", 1_200_000),
        ("1.200,00", 1200),
        ("1\u{202f}200", 1200),
        ("1.200000e+03", 1200),
        ("3e+05", 300_000),
    ] {
        assert_eq!(id(text).unwrap(), value, "{text}");
    }
    for (text, reason) in [
        ("18446744073709551616", "too large"),
        ("9e+30", "too large"),
        ("-4", "negative"),
        ("2.000", "thousands separator"),
        ("1,200", "thousands separator"),
        ("1.23E+08", "rounded"),
        ("1E+08", "rounded"),
        ("1.5", "not a whole number"),
        ("0.125", "not a whole number"),
        ("1.25e+01", "not a whole number"),
        ("12 34", "not a whole number"),
        ("4K", "not a whole number"),
        ("0x", "not a whole number"),
    ] {
        let message = id(text).expect_err(text).to_string();
        assert!(message.starts_with(&format!("line 2: the id `{text}` ")), "{message}");
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn every_bad_line_is_reported_and_changes_nothing() {
    let bad = [
        ("a,1,32", "IdInUse { id: 1, allocated_on: 2 }"),
        ("f,2,", "UnknownId(2)"),
        ("f,1,17", "SizeMismatch { freed: 17, allocated: 16, allocated_on: 2 }"),
        ("a,3,0", "ZeroSize"),
        ("a,3", "MissingField(\"size\")"),
        ("f,,", "MissingField(\"id\")"),
        (",3,8", "MissingField(\"op\")"),
        ("Total,,16", "UnknownOp(\"Total\")"),
        ("a,3,1,024", "TooManyFields"),
        ("a,\"3\"4,8", "TextAfterQuote"),
        ("a,3,\"8\" \"\"", "TextAfterQuote"),
    ];
    let text = format!("op,id,size\na,1,16\n{}\nf,1,\n", bad.map(|(line, _)| line).join("\n"));
    let mut reader = TraceReader::new(text.as_bytes()).unwrap().skip(1);
    for (line, (_, kind)) in (3..).zip(bad) {
        let error = reader.next().unwrap().unwrap_err();
        assert_eq!((error.line(), &*format!("{:?}", error.kind())), (Some(line), kind));
        assert!(!error.is_fatal());
    }
    assert_eq!(Vec::from_iter(reader.map(|event| event.unwrap().size)), [16]);
}

#[test]
fn a_row_of_several_lines_is_not_taken_for_a_header() {
    let error = read("op,id,size\nop;id;size;,\"\na;1;8\"\n").unwrap_err();
    assert!(error.to_string().starts_with("line 2: unknown op `op;id;size;`"), "{error}");
}

#[test]
fn faults_that_end_the_trace() {
    for (text, line, kind) in [
        ("", None, "NoHeader"),
        ("op id size\na 1 8\n", None, "NoHeader"),
        ("Run 7\na,1,8\nop,id,size\n", Some(2), "NoHeader"),
        ("\nop,id,size (MB)\na,1,8\n", Some(2), "MissingColumn(\"size\")"),
        ("op,id,size,ID\n", Some(1), "DuplicateColumn(\"id\")"),
        ("op,id,size,note\na,1,8,\"open\nf,1,,\n", Some(2), "UnclosedQuote"),
        ("PK\x03\x04", None, "UnsupportedFormat(\"a zip archive or a spreadsheet\")"),
    ] {
        let error = read(text).expect_err(text);
        assert_eq!((error.line(), &*format!("{:?}", error.kind())), (line, kind), "{text}");
        assert!(error.is_fatal());
    }
}

#[test]
fn title_lines_have_a_limit() {
    let titled = |lines| read("title\n".repeat(lines) + "op,id,size\na,1,8");
    assert_eq!(titled(MAX_TITLE_LINES).unwrap().len(), 1);
    assert!(matches!(titled(MAX_TITLE_LINES + 1).unwrap_err().kind(), TraceErrorKind::NoHeader));
}

#[test]
fn messages_quote_little_and_nothing_raw() {
    let message =
        read(format!("op,id,size\n\x1b{},1,8", "x".repeat(5000))).unwrap_err().to_string();
    assert!(message.len() < 150 && message.contains("`\\u{1b}xxx"), "{message}");
}

const PIECES: &str =
    "a,|f,|1|0|000|,|,|;|\"|\n|\n|\r|.|e|0x|#| |é|\u{a0}|\u{feff}|op,id,size|99999999999";

proptest! {
    #![proptest_config(repeatable_cases())]

    #[test]
    fn slots_are_dense_and_never_shared(steps in collection::vec((any::<bool>(), 0..12u64), 0..80)) {
        let line = |&(alloc, id): &(bool, u64)| format!("{},{id},8\n", if alloc { 'a' } else { 'f' });
        let text = String::from("op,id,size\n") + &steps.iter().map(line).collect::<String>();
        let results = Vec::from_iter(TraceReader::new(text.as_bytes()).unwrap());
        prop_assert_eq!(results.len(), steps.len());

        let (mut slots, mut most_live) = (HashMap::new(), 0);
        for ((alloc, id), result) in steps.into_iter().zip(results) {
            prop_assert_eq!(result.is_ok(), alloc != slots.contains_key(&id));
            let Ok(event) = result else { continue };
            if alloc {
                prop_assert!(slots.values().all(|&slot| slot != event.slot));
                slots.insert(id, event.slot);
                most_live = most_live.max(slots.len());
                prop_assert!(event.slot < most_live);
            } else {
                prop_assert_eq!(slots.remove(&id), Some(event.slot));
            }
        }
    }

    #[test]
    fn any_text_gives_at_most_one_item_a_line(
        pieces in collection::vec(sample::select(Vec::from_iter(PIECES.split('|'))), 0..60),
    ) {
        let text = format!("op,id,size\na,1,{}", pieces.concat());
        let mut last = 1;
        for result in TraceReader::new(text.as_bytes()).unwrap() {
            let line = result.map_or_else(|error| error.line().unwrap(), |event| event.line);
            prop_assert!(line > last);
            last = line;
        }
    }
}
