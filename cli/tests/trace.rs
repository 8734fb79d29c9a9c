//! The trace reader, on clean files and on files as spreadsheets and Windows save them.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use streampool_cli::trace::Operation::*;
use streampool_cli::trace::{MAX_POOLS, MAX_STREAMS, Trace};

const HEADER: &str = "op,id,bytes,stream\n";
const CLEAN: &str =
    "op,id,bytes,stream\nalloc,7,1000,3\nalloc,8,24,0\nfree,7,1000,0\nalloc,7,500,3\n";

/// Every kind of row, in two pools.
const FULL: &str = "op,id,bytes,stream,pool\nalloc,1,1000,3,large\nalloc,2,999,0,small\n\
    record,1,,3,\nwait,1,,0,\nuse,1,,0,\nuse,2,,3,\nalloc,3,8,none,large\nuse,3,,none,\n\
    free,3,8,none,\nfree,2,999,0,\nfree,1,1000,idle,\nalloc,1,16,none,large\n";

fn read(text: impl AsRef<[u8]>) -> Trace {
    Trace::read(text.as_ref()).unwrap()
}

#[track_caller]
fn assert_refused(source: impl Read, expected: &str) {
    let message = Trace::read(source).unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn ids_and_streams_become_dense_indices() {
    let trace = read(CLEAN);
    let expected = [
        Alloc { slot: 0, stream: 0, bytes: 1000 },
        Alloc { slot: 1, stream: 1, bytes: 24 },
        Free { slot: 0, stream: 1 },
        Alloc { slot: 0, stream: 0, bytes: 500 },
    ];
    assert_eq!(trace.operations(), expected);
    assert_eq!(trace.cleanup(), [Free { slot: 0, stream: 0 }, Free { slot: 1, stream: 1 }]);
    assert_eq!((trace.slots(), trace.streams(), trace.peak_live_bytes()), (2, 2, 1024));
}

#[test]
fn every_kind_of_row_is_read_for_the_largest_pool() {
    let trace = read(FULL);
    let expected = [
        Alloc { slot: 0, stream: 0, bytes: 1000 },
        Record { event: 0, stream: 0 },
        Wait { event: 0, stream: 1 },
        Use { slot: 0, stream: Some(1) },
        AllocSync { slot: 1, bytes: 8 },
        Use { slot: 1, stream: None },
        FreeSync { slot: 1 },
        FreeIdle { slot: 0 },
        AllocSync { slot: 0, bytes: 16 },
    ];
    assert_eq!((trace.operations(), trace.cleanup()), (&expected[..], &[FreeIdle { slot: 0 }][..]));
    assert_eq!((trace.slots(), trace.events(), trace.peak_live_bytes()), (2, 1, 1008));
}

#[test]
fn an_event_holds_its_slot_from_its_latest_record_to_its_last_wait() {
    let rows = "alloc,1,8,0 record,1,,0 record,2,,0 record,3,,0 wait,1,,0 record,1,,0 wait,2,,0 \
                wait,1,,0 record,4,,0 wait,4,,0";
    let trace = read(HEADER.to_owned() + &rows.replace(' ', "\n"));
    let (mut slots, mut awaited) = (vec![0; trace.events()], Vec::new());
    for (row, operation) in trace.operations().iter().enumerate() {
        match *operation {
            Record { event, .. } => slots[event as usize] = row,
            Wait { event, .. } => awaited.push(slots[event as usize]),
            _ => {}
        }
    }
    assert_eq!((awaited, slots.len()), (vec![1, 2, 5, 8], 3));
}

#[test]
fn other_ways_of_saving_give_the_same_trace() {
    [CLEAN, FULL].into_iter().for_each(assert_robust);
}

fn assert_robust(clean: &str) {
    let quoted = clean.lines().map(|line| format!("\"{}\"\r\n", line.replace(',', "\",\"")));
    let reversed = clean.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n");
    let texts = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "\r") + "\n",
        format!("Run 5, 3.5\" disk\n\n\"op, id, bytes\n{clean}"),
        format!("Run 5;;;\n{}", clean.replace(',', ";")).replace('\n', "\r"),
        clean.replace(',', ";"),
        clean.replace(',', "\t"),
        clean.to_uppercase(),
        clean.replace(',', " , "),
        format!("\n,,,\n{}", clean.replace('\n', "\n\n , ,,\r\n")),
        clean.replace('\n', ",note\n"),
        clean.replace("free,7,1000", "free,7,"),
        clean.replace(",1000,", ",1000.0,"),
        clean.trim_end().to_owned(),
        clean.replace('\n', ",\"two, short\nlines\n\"\n"),
        format!("\t\n;;;\n{clean}"),
        format!(",,,\n\"\",\"\"\n{}", clean.replace(',', ";")),
        clean.lines().map(|line| format!("\"a, b\";{}\n", line.replace(',', ";"))).collect(),
        clean.replacen('\n', &"\n".repeat(100_000), 1),
        quoted.clone().collect::<String>().replace(',', ", "),
        quoted.clone().collect::<String>().replace(',', " ; "),
        quoted.collect(),
        reversed.collect(),
    ];
    for text in texts {
        assert_eq!(read(&text).operations(), read(clean).operations(), "{text:?}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&utf16), read(clean));
    assert_eq!(read(gzip(&utf16)), read(clean));
    let (front, back) = clean.as_bytes().split_at(30);
    assert_eq!(read([gzip(front), gzip(back)].concat()), read(clean));
}

#[test]
fn a_file_that_is_cut_off_gives_its_whole_rows() {
    let first_two = FULL.find("record").unwrap();
    for end in first_two..=FULL.len() {
        let (text, trace) = (&FULL[..end], read(&FULL[..end]));
        let row_end = end + FULL[end - 1..].find('\n').unwrap();
        let [before, after] = [text.rfind('\n').unwrap() + 1, row_end].map(|at| read(&FULL[..at]));
        if end + 1 >= row_end {
            assert_eq!(trace, after, "{text:?}");
        } else {
            assert!([before.operations(), after.operations()].contains(&trace.operations()));
            assert!(trace.warnings()[0].contains("cut off"), "{text:?}");
        }
    }
}

#[test]
fn an_rmm_log_is_read() {
    let log = "Thread,Time,Action,Pointer,Size,Stream\n\
        1,09:41:07.250318,allocate,0x7f3a5c000000,1000,0x55d1c8a4e2f0\n\
        2,09:41:07.250319,allocate,0x7f3a5c000400,24,0\n\
        2,09:41:07.250320,allocate failure,(nil),99999999999,0\n\
        2,09:41:07.250321,allocate,(nil),0,0\n\
        2,09:41:07.250322,free,(nil),0,0\n\
        1,09:41:07.250323,free,0x7f3a5c000000,1000,0x0\n\
        1,09:41:07.250324,allocate,0x7f3a5c000000,500,0x55d1c8a4e2f0\n";
    assert_eq!(read(log).operations(), read(CLEAN).operations());
}

#[test]
fn a_bad_row_is_named_by_line_and_cause() {
    let cases = [
        ("resize,1,8,0", "`op` is \"resize\""),
        ("alloc,2,1.5E+08,0", "`bytes` is \"1.5E+08\""),
        ("alloc,2,\"1,024\",0", "`bytes` is \"1,024\""),
        ("alloc,2,1,024,0", "`bytes` may be 1,024 with a thousands separator"),
        ("alloc,2,8,0,7", "the header has 4 columns, but this row has 5"),
        ("alloc,2,8", "the header has 4 columns, but this row has 3"),
        ("alloc,2,1.000,0", "`bytes` is \"1.000\""),
        ("alloc,2,-8,0", "`bytes` is \"-8\""),
        ("alloc,2,8,", "`stream` is \"\""),
        ("alloc,2,18446744073709551615,0", "18446744073709551615 more bytes would pass"),
        ("alloc,1,8,0", "block 1 (0x1) is allocated again"),
        ("free,2,8,0", "block 2 (0x2) is freed, but was never allocated"),
        ("use,2,,0", "block 2 (0x2) is used, but was never allocated"),
        ("wait,1,,0", "event 1 (0x1) is waited for, but was never recorded"),
        ("record,1,,none", "`stream` is `none`, but events need a stream"),
        ("alloc,2,8,idle", "`stream` is `idle`, which only a free can be"),
        ("free,1,9,0", "block 1 has 8 bytes, but is freed as 9"),
    ];
    for (row, cause) in cases {
        for (line_end, tail) in [("\n", ""), ("\n", "\nfree,1,8,0\n"), ("\r\n", "\n"), ("\r", "\n")]
        {
            // With no line end, these are what a kill leaves.
            if tail.is_empty() && "alloc,2,8,".starts_with(row) {
                continue;
            }
            let text = format!("{HEADER}alloc,1,8,0\n\n{row}{tail}").replace('\n', line_end);
            assert_refused(text.as_bytes(), &format!("line 4: {cause}"));
            let titled = format!("A title{line_end}{text}");
            assert_refused(titled.as_bytes(), &format!("line 5: {cause}"));
        }
    }
}

#[test]
fn an_unclosed_quote_is_named_by_line() {
    let long = "free,1,8,0,\n".repeat(200_000);
    for rows in [
        "alloc,\"2,8,0\nfree,1,8,0\n",
        "alloc,2,8,0,\"a\nfree,1,8,0,\n",
        "alloc,2,8,0,\"a\nalloc,3,8,0,\"a\"\nfree,1,8,0,\n",
        "alloc,2,8,0,\"a\n",
        "\"\n",
        &format!("alloc,2,8,0,\"a\n{long}"),
    ] {
        for line_end in ["\n", "\r\n"] {
            let text = format!("op,id,bytes,stream,pool\nalloc,1,8,0,a\n\n{rows}");
            assert_refused(
                text.replace('\n', line_end).as_bytes(),
                "line 4: a quote is not closed",
            );
        }
    }
}

#[test]
fn a_thousands_separator_cannot_hide_under_a_further_column() {
    let file = |column, rows: &str| format!("op,id,bytes,stream,{column}\n{rows}");
    for (column, rows, cause) in [
        ("pool", "alloc,1,4,096,0", "line 2: `bytes` may be 4,096"),
        ("pool", "alloc,1,4,512,none,", "line 2: `bytes` may be 4,512"),
        ("pool", "alloc,1,4,512,0\nfree,1,,0", "line 2: `bytes` may be 4,512"),
        ("pool", "alloc,1,8,0\nalloc,2,4,512,0", "line 3: `bytes` may be 4,512"),
        ("", "alloc,1,4,512,0", "line 2: `bytes` may be 4,512"),
        (",", "alloc,1,1,148,576,0", "line 2: `bytes` may be 1,148"),
        ("", "alloc,1,234,4096,0,", "line 2: `id` may be 1,234"),
    ] {
        assert_refused(file(column, rows).as_bytes(), cause);
    }
    for (column, rows) in [
        ("time", "alloc,1,4,512,0\nfree,1,4,512,1"),
        ("pool", "alloc,1,4,512,main\nfree,1,,0"),
        ("", "alloc,1,4,512,"),
    ] {
        assert_eq!(read(file(column, rows)).peak_live_bytes(), 4);
    }
}

#[test]
fn wide_text_that_is_not_marked_as_utf16_is_named() {
    for text in [CLEAN.to_owned(), format!("\r\n{CLEAN}"), CLEAN.replacen("op", "\"op\"", 1)] {
        for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_refused(&text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()[..], "NUL");
        }
        for bytes in [u32::to_le_bytes, u32::to_be_bytes] {
            let units = format!("\u{feff}{text}").chars().map(u32::from).collect::<Vec<_>>();
            assert_refused(&units.into_iter().flat_map(bytes).collect::<Vec<_>>()[..], "NUL");
        }
    }
}

#[test]
fn a_bad_file_is_named_by_cause() {
    assert_refused(&b""[..], "no allocations");
    assert_refused(HEADER.as_bytes(), "no allocations");
    assert_refused(format!("{HEADER}record,1,,0").as_bytes(), "no allocations");
    assert_refused(&b"alloc,1,8,0\n"[..], "line 1: expected the header");
    assert_refused(&b"op,id,size,stream\n"[..], "no `bytes` column");
    assert_refused(&b"op,id,bytes,stream,id\n"[..], "two `id` columns");
    assert_refused(&b"A title\nop,id,size,stream\n"[..], "line 2: the header has no `bytes`");
    assert_refused(format!("alloc,9,8,0\n{CLEAN}").as_bytes(), "line 1: expected the header");
    assert_refused(format!("{CLEAN}Total,1524").as_bytes(), "line 6: the header has 4 columns");
    let whole = gzip(CLEAN.as_bytes());
    assert_refused(&whole[..whole.len() - 4], "damaged or cut short");
}

#[test]
fn endless_input_is_refused() {
    for byte in [b'7', b',', 0] {
        assert_refused(HEADER.as_bytes().chain(io::repeat(byte)), "line 2: no row ends within");
    }
    assert_refused(HEADER.as_bytes().chain(io::repeat(b'\n')), "line 2: more blank rows");
    let sparse = ("\n".repeat(60_000) + "record,1,,0\n").repeat(40);
    assert_refused((HEADER.to_owned() + &sparse).as_bytes(), "more blank rows");
    assert_refused((HEADER.to_owned() + &",\n".repeat(2_000_001)).as_bytes(), "more blank rows");
}

#[test]
fn the_stream_limit_is_exact() {
    let rows = |count| (0..count).map(|n| format!("alloc,{n},8,{n}\n")).collect::<String>();
    assert_eq!(read(HEADER.to_owned() + &rows(MAX_STREAMS)).streams(), MAX_STREAMS);
    assert_refused((HEADER.to_owned() + &rows(MAX_STREAMS + 1)).as_bytes(), "more streams");
}

#[test]
fn the_limits_on_pools_are_exact() {
    let rows = |count| (0..count).map(|n| format!("alloc,{n},{n},0,{n}\n")).collect::<String>();
    let file = |rows: String| "op,id,bytes,stream,pool\n".to_owned() + &rows;
    assert_eq!(read(file(rows(MAX_POOLS))).peak_live_bytes(), MAX_POOLS - 1);
    assert_refused(file(rows(MAX_POOLS + 1)).as_bytes(), "more pools");
    read(file(format!("alloc,1,8,0,{:p<256}", "")));
    assert_refused(file(format!("alloc,1,8,0,{:p<257}", "")).as_bytes(), "`pool` is longer");
}

#[test]
fn a_gzip_bomb_of_valid_rows_is_refused() {
    let padding = "x".repeat(60_000);
    let rows = gzip(format!("alloc,1,8,0,{padding}\nfree,1,8,0,{padding}\n").as_bytes());
    let bomb = [gzip(b"op,id,bytes,stream,note\n"), rows.repeat(100_000)].concat();
    assert_refused(&bomb[..], "expands past the limit");
}
