//! The overrides on disk. A crash at any moment leaves either the old file or the new one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use tempfile::TempPath;

use super::overrides::Overrides;

const VERSION: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum StateFileError {
    #[error("cannot read the state file {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot write the state file {0}: {1}")]
    Write(PathBuf, io::Error),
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
    #[serde(rename = "overlay")]
    overrides: L,
}

#[derive(Debug)]
pub struct StateFile {
    path: PathBuf,
    /// Once a successor has read the file, only that one may write it.
    pub(super) is_given_up: bool,
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        // A rename would replace a symbolic link instead of its target.
        Self {
            path: fs::canonicalize(&path).unwrap_or(path),
            is_given_up: false,
        }
    }

    /// A missing or blank file is written at once, so that a bad path shows at start-up.
    pub(super) fn load_or_create(&self) -> Result<Overrides, StateFileError> {
        if let Some(overrides) = self.load()? {
            return Ok(overrides);
        }
        fs::create_dir_all(self.folder()).map_err(|cause| self.unwritable(cause))?;
        self.save(&Overrides::default())?;
        Ok(Overrides::default())
    }

    /// `None` if the file is missing or blank.
    pub fn load(&self) -> Result<Option<Overrides>, StateFileError> {
        let bytes = match fs::read(&self.path) {
            Ok(bytes) => bytes,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(cause) => return Err(StateFileError::Read(self.path.clone(), cause)),
        };
        let (json, _, has_bad_bytes) = encoding_rs::UTF_8.decode(&bytes);
        if has_bad_bytes {
            return Err(self.damaged("it is not UTF-8"));
        }
        if json.trim_ascii().is_empty() {
            return Ok(None);
        }
        // Read first, since another version may lay out the rest differently.
        let Contents::<Option<IgnoredAny>> { version, .. } =
            serde_json::from_str(&json).map_err(|error| self.damaged(error))?;
        if version != VERSION {
            return Err(StateFileError::Version {
                path: self.path.clone(),
                found: version,
            });
        }
        let contents: Contents<Overrides> =
            serde_json::from_str(&json).map_err(|error| self.damaged(error))?;
        contents
            .overrides
            .validate()
            .map_err(|problem| self.damaged(problem))?;
        Ok(Some(contents.overrides))
    }

    /// Blocks until the overrides are on disk.
    pub(super) fn save(&self, overrides: &Overrides) -> Result<(), StateFileError> {
        self.replace(overrides)
            .map_err(|cause| self.unwritable(cause))?;
        // The rename has happened and cannot be reported as a failure. Some file systems cannot
        // sync a folder at all.
        if let Err(error) = File::open(self.folder()).and_then(|folder| folder.sync_all()) {
            tracing::warn!(%error, "cannot sync the state file's folder; a power cut may undo the last change");
        }
        Ok(())
    }

    fn replace(&self, overrides: &Overrides) -> io::Result<()> {
        let mut json = serde_json::to_vec_pretty(&Contents {
            version: VERSION,
            overrides,
        })?;
        json.push(b'\n');
        // A fixed name, so that crashes leave at most one such file behind.
        let draft = TempPath::try_from_path(self.path.with_added_extension("tmp"))?;
        let mut file = File::create(&draft)?;
        if let Ok(old) = fs::metadata(&self.path) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(&json)?;
        file.sync_all()?;
        Ok(draft.persist(&self.path)?)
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
        StateFileError::Write(self.path.clone(), cause)
    }
}
