//! Replaces a file so that a crash at any moment leaves either the old one or the new one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use serde::Serialize;
use tempfile::TempPath;

/// Blocks until the contents are on disk.
pub fn write_json(path: &Path, contents: &impl Serialize) -> io::Result<()> {
    let mut json = serde_json::to_vec_pretty(contents)?;
    json.push(b'\n');
    // A fixed name, so that crashes leave at most one such file behind.
    let draft = TempPath::try_from_path(path.with_added_extension("tmp"))?;
    let mut file = File::create(&draft)?;
    if let Ok(old) = fs::metadata(path) {
        file.set_permissions(old.permissions())?;
    }
    file.write_all(&json)?;
    file.sync_all()?;
    draft.persist(path)?;
    // The rename has happened and cannot be reported as a failure. Some file systems cannot sync a
    // folder at all.
    if let Err(error) = File::open(folder_of(path)).and_then(|folder| folder.sync_all()) {
        let file = path.display();
        tracing::warn!(%error, %file, "cannot sync the file's folder; a power cut may undo the last change");
    }
    Ok(())
}

pub(super) fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
