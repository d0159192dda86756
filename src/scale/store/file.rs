//! The ledger in a folder beside the state file. Of two routers that overlap, the first one acts.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use anyhow::Context;
use tokio::task::spawn_blocking;

use crate::{discovery::write_json, scale::ledger::Ledger};

pub struct LedgerFile {
    pub folder: PathBuf,
    lock: Option<File>,
}

impl LedgerFile {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, lock: None }
    }

    fn path(&self) -> PathBuf {
        self.folder.join("ledger.json")
    }

    pub fn exists(&self) -> bool {
        self.path().exists()
    }

    /// Returns whether this router holds the folder.
    pub async fn read(&mut self, ledger: &mut Ledger) -> anyhow::Result<bool> {
        if self.lock.is_some() {
            return Ok(true);
        }
        let path = self.path();
        let context = || format!("cannot read {}", path.display());
        (DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder))
        .with_context(context)?;
        let lock = File::create(self.folder.join("lock")).with_context(context)?;
        let lock = lock.try_lock().is_ok().then_some(lock);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            json => *ledger = Ledger::read(&json.with_context(context)?).with_context(context)?,
        }
        self.lock = lock;
        Ok(self.lock.is_some())
    }

    pub async fn save(&self, ledger: &Ledger) -> anyhow::Result<()> {
        let (path, ledger) = (self.path(), ledger.clone());
        let writing = spawn_blocking(move || write_json(&path, &ledger));
        (writing.await?).with_context(|| format!("cannot write {}", self.path().display()))
    }
}
