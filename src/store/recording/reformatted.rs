//! Restores a recording that a JSON tool has rewritten, with its keys sorted or over many lines.

use std::{fs::File, io::Write, sync::Arc};

use anyhow::{Result, ensure};

use super::{
    Header,
    lines::{LONGEST_LINE, Lines, Store},
};

const LONGEST_HEADER: usize = 512;

/// Replaces `object` with the next one, on one line. A string has no line break, so joining the lines is safe.
fn next_object(lines: &mut Lines, object: &mut Vec<u8>, longest: u64) -> Result<bool> {
    let mut line = Vec::new();
    object.clear();
    while lines.next(&mut line)? {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
        // Only the outermost brace is not indented.
        let is_last = if object.is_empty() { !line.is_empty() && line != b"{" } else { line == b"}" };
        object.extend(line.trim_ascii_start());
        ensure!(object.len() as u64 <= longest, "it has an object that is larger than any recording's");
        if is_last {
            return Ok(true);
        }
    }
    Ok(false)
}

fn as_header(object: &[u8]) -> Option<Header> {
    if object.len() <= LONGEST_HEADER { serde_json::from_slice(object).ok() } else { None }
}

/// A compressed copy in the usual form, if `store` starts with a header in any form.
pub fn restore(store: &Store, compressed: bool) -> Result<Option<Store>> {
    let (mut lines, mut object) = (Lines::new(store, compressed, 0), Vec::new());
    let has_first = next_object(&mut lines, &mut object, LONGEST_HEADER as u64).unwrap_or(false);
    let mut next_header = if has_first { as_header(&object) } else { None };
    if next_header.is_none() {
        return Ok(None);
    }
    let copy: File = tempfile::tempfile()?;
    while let Some(header) = next_header.take() {
        let mut frame = zstd::Encoder::new(&copy, 1)?;
        writeln!(frame, "{}", serde_json::to_string(&header)?)?;
        while next_header.is_none() && next_object(&mut lines, &mut object, LONGEST_LINE)? {
            next_header = as_header(&object);
            if next_header.is_none() {
                object.push(b'\n');
                frame.write_all(&object)?;
            }
        }
        frame.finish()?;
    }
    Ok(Some(Store::File(Arc::new(copy))))
}
