//! The overlay on disk. A crash at any moment leaves either the old file or the new one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::Overlay;

const VERSION: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum StateFileError {
    #[error("cannot read the state file {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write the state file {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "the state file {path} is damaged: {problem}. It was left as it is: repair it, or move it away to start without its registrations"
    )]
    Damaged { path: PathBuf, problem: String },
    #[error(
        "the state file {path} has version {found}, but this Baton reads version {VERSION}. It was left as it is: run a newer Baton, or move it away"
    )]
    Version { path: PathBuf, found: u64 },
}

#[derive(Serialize, Deserialize)]
struct Contents<L> {
    version: u64,
    overlay: L,
}

/// Read first, since another version may lay out the rest differently.
#[derive(Deserialize)]
struct Header {
    version: u64,
}

#[derive(Debug)]
pub struct StateFile {
    path: PathBuf,
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        // A rename would replace a symbolic link instead of its target.
        Self {
            path: fs::canonicalize(&path).unwrap_or(path),
        }
    }

    /// A missing or blank file is written at once, so that a bad path shows at start-up.
    pub(super) fn load_or_create(&self) -> Result<Overlay, StateFileError> {
        if let Some(overlay) = self.load()? {
            return Ok(overlay);
        }
        fs::create_dir_all(self.folder()).map_err(|cause| self.unwritable(cause))?;
        self.save(&Overlay::default())?;
        Ok(Overlay::default())
    }

    /// `None` if the file is missing or blank.
    pub fn load(&self) -> Result<Option<Overlay>, StateFileError> {
        let bytes = match fs::read(&self.path) {
            Ok(bytes) => bytes,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(cause) => {
                return Err(StateFileError::Read {
                    path: self.path.clone(),
                    cause,
                });
            }
        };
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        if json.trim_ascii().is_empty() {
            return Ok(None);
        }
        let Header { version } =
            serde_json::from_slice(json).map_err(|error| self.damaged(error))?;
        if version != VERSION {
            return Err(StateFileError::Version {
                path: self.path.clone(),
                found: version,
            });
        }
        let contents: Contents<Overlay> =
            serde_json::from_slice(json).map_err(|error| self.damaged(error))?;
        contents
            .overlay
            .validate()
            .map_err(|problem| self.damaged(problem))?;
        Ok(Some(contents.overlay))
    }

    /// Blocks until the overlay is on disk.
    pub(super) fn save(&self, overlay: &Overlay) -> Result<(), StateFileError> {
        let draft = self.path.with_added_extension("tmp");
        if let Err(cause) = self.replace(&draft, overlay) {
            fs::remove_file(&draft).ok();
            return Err(self.unwritable(cause));
        }
        // The rename has happened and cannot be reported as a failure. Some file systems cannot
        // sync a folder at all.
        if let Err(error) = File::open(self.folder()).and_then(|folder| folder.sync_all()) {
            tracing::warn!(%error, "cannot sync the state file's folder; a power cut may undo the last change");
        }
        Ok(())
    }

    fn replace(&self, draft: &Path, overlay: &Overlay) -> io::Result<()> {
        let mut json = serde_json::to_vec_pretty(&Contents {
            version: VERSION,
            overlay,
        })?;
        json.push(b'\n');
        let mut file = File::create(draft)?;
        if let Ok(old) = fs::metadata(&self.path) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(&json)?;
        file.sync_all()?;
        fs::rename(draft, &self.path)
    }

    fn folder(&self) -> &Path {
        let parent = self
            .path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        parent.unwrap_or(Path::new("."))
    }

    fn damaged(&self, problem: impl ToString) -> StateFileError {
        StateFileError::Damaged {
            path: self.path.clone(),
            problem: problem.to_string(),
        }
    }

    fn unwritable(&self, cause: io::Error) -> StateFileError {
        StateFileError::Write {
            path: self.path.clone(),
            cause,
        }
    }
}
