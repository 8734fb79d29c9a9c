//! Users' own traces.

use std::fs;

use streampool_bench::traces;

#[test]
fn rows_that_peers_have_no_call_for_are_refused_by_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |rows: &str| {
        fs::write(&file, format!("op,id,bytes,stream\nalloc,1,8,0\n{rows}\n")).unwrap();
        traces::read(&[file.path().display().to_string()])
    };
    assert_eq!(read("free,1,,1").unwrap()[0].1.operations().len(), 2);
    for (rows, cause) in [
        ("use,1,,1", "`use` rows"),
        ("record,1,,0\nwait,1,,1", "`record` or `wait` rows"),
        ("alloc,2,8,none", "`none` or `idle`"),
        ("free,1,,idle", "`none` or `idle`"),
    ] {
        let message = format!("{:#}", read(rows).unwrap_err());
        assert!(message.contains(cause) && message.contains("streampool replay"), "{message}");
    }
}
