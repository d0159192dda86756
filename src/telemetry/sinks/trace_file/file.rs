//! Appends lines of JSON to a file of bounded size.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use serde::Serialize;

/// Leaves nothing behind, and changes no file.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match File::options().read(true).append(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let folder = path.parent().filter(|folder| *folder != "");
            let trial = tempfile::tempfile_in(folder.unwrap_or(Path::new(".")));
            // The full error would name a file that the user has never heard of.
            trial.map(drop).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => io::Error::other("its folder does not exist"),
                kind => kind.into(),
            })
        }
        opened => opened.map(drop),
    }
}

/// A file that would outgrow `max_bytes` first replaces the one whose name adds `.1`. The file is
/// opened for each call, so it may also be moved away at any time.
pub fn append(path: &Path, lines: &[impl Serialize], max_bytes: u64) -> io::Result<()> {
    let mut text = Vec::new();
    for line in lines {
        serde_json::to_writer(&mut text, line)?;
        text.push(b'\n');
    }
    let open = || {
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
    };
    let mut file = open()?;
    if let Some(last) = file.metadata()?.len().checked_sub(1) {
        // A crash or a full disk may have torn the last line, which must not spoil the next.
        let mut ending = [0];
        file.read_exact_at(&mut ending, last)?;
        if ending != *b"\n" {
            file.write_all(b"\n")?;
        }
        if last + text.len() as u64 >= max_bytes {
            fs::rename(path, path.with_added_extension("1"))?;
            file = open()?;
        }
    }
    file.write_all(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_file_replaces_its_predecessor() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.jsonl");
        for line in 100..105 {
            append(&path, &[line], 8).unwrap();
        }
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(read("trace.jsonl.1"), "102\n103\n");
        assert_eq!(read("trace.jsonl"), "104\n");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[test]
    fn a_torn_line_is_ended_before_the_next_begins() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "1\n{\"to").unwrap();
        append(file.path(), &[2], 100).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "1\n{\"to\n2\n");
    }
}
