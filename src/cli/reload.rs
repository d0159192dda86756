//! Applies the configuration, key and certificate files again when they change, or on SIGHUP.
//!
//! Files are compared by content. That sees a renamed file, Kubernetes' swapped symbolic links and
//! a network file system alike, where change events would miss some.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use serde_json::{Map, Value};
use tokio::{runtime::Handle, signal::unix::Signal, time::timeout};
use toml::Table;
use tracing::{error, info, warn};
use twox_hash::XxHash3_64;

use super::{
    config::{ConfigArgs, Loaded},
    credentials::Credentials,
    logging,
    router::Router,
    text_file::read_text,
};
use crate::{
    discovery::{Registrations, Sources},
    fleet::Source,
    scale::Pools,
    schedule::{Aliases, Scheduler, Settings},
    telemetry::{Telemetry, run_blocking},
};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// A hash of each watched file, or None for one that cannot be read.
type Contents = Vec<Option<u64>>;

pub struct Reloader {
    args: ConfigArgs,
    /// The keys that the router started with, which most of its parts keep for good.
    started_with: Table,
    current: Loaded,
    /// Includes files that only a refused configuration names, so that mending one is noticed.
    credential_files: Vec<PathBuf>,
    tried: Contents,
    last_seen: Contents,
    scheduler: Scheduler,
    telemetry: Telemetry,
    sources: Sources,
    pools: Pools,
    registrations: Registrations,
    credentials: Credentials,
}

impl Reloader {
    /// Starts the router too, because the files must be noted before it reads them.
    pub async fn start(args: ConfigArgs, loaded: Loaded) -> anyhow::Result<(Router, Self)> {
        let credential_files: Vec<PathBuf> =
            loaded.config.credential_files().map(Into::into).collect();
        let file = args
            .file()
            .map(|path| path.is_file().then(|| hash(&loaded.file_text)));
        let credentials = credential_files.iter().map(|path| hash_file(path));
        let tried: Contents = file.into_iter().chain(credentials).collect();
        let router = Router::start(loaded.config.clone()).await?;
        let reloader = Self {
            args,
            started_with: loaded.keys.clone(),
            current: loaded,
            credential_files,
            last_seen: tried.clone(),
            tried,
            scheduler: router.scheduler.clone(),
            telemetry: router.telemetry.clone(),
            pools: router.pools.clone(),
            sources: router.sources.clone(),
            registrations: router.registrations.clone(),
            credentials: router.credentials.clone(),
        };
        Ok((router, reloader))
    }

    pub async fn watch(mut self, mut hangup: Signal) {
        loop {
            let asked = timeout(LOOK_EVERY, hangup.recv()).await.is_ok();
            let look = move || {
                self.look(asked);
                self
            };
            self = run_blocking(look).await;
        }
    }

    fn look(&mut self, asked: bool) {
        let seen = self.contents();
        // A file that is being written can be valid and yet lack half the fleet.
        let has_settled = seen == self.last_seen;
        if asked || (has_settled && seen != self.tried) {
            self.tried.clone_from(&seen);
            match self.reload() {
                Ok(()) => {
                    self.sources.succeeded(Source::Config.name());
                    info!("reloaded the configuration");
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    error!(%error, "refused the new configuration; the old one stays");
                    self.sources.failed(Source::Config.name(), error);
                }
            }
        }
        self.last_seen = seen;
    }

    fn contents(&self) -> Contents {
        let credential_files = self.credential_files.iter().map(AsRef::as_ref);
        let files = self.args.file().into_iter().chain(credential_files);
        files.map(hash_file).collect()
    }

    fn reload(&mut self) -> anyhow::Result<()> {
        // A pipe, as from `--config <(…)`, would read as empty the second time.
        let is_pipe = |path: &Path| path.exists() && !path.is_file();
        let text = match self.args.file().is_some_and(is_pipe) {
            true => self.current.file_text.clone(),
            false => self.args.read_file()?,
        };
        // A failed `generate > baton.toml` would otherwise remove the fleet and every key.
        let was_emptied = text.trim().is_empty() && !self.current.file_text.trim().is_empty();
        ensure!(
            !was_emptied,
            "the file is now empty; if that is meant, leave a comment in it"
        );
        let next = self.args.load_over(text)?;
        self.credential_files = next.config.credential_files().map(Into::into).collect();
        let (aliases, in_force) = (next.config.aliases_by_name(), self.scheduler.aliases());
        (self.scheduler).check_aliases(&Aliases::new(aliases.clone(), in_force.changes.clone()))?;
        // This is the last step that can refuse.
        self.credentials.reload(&next.config)?;
        let tenants = self.credentials.tenants.current();
        self.telemetry.list_tenants(tenants.listed_names());

        let patch = changed_settings(&self.current.config.settings(), &next.config.settings());
        if !patch.is_empty() {
            self.scheduler.patch_settings(&patch)?;
            self.forget_saved(&patch);
        }
        let movable = next.config.movable;
        (self.scheduler).update(|registry, _| registry.set_movable_by_default(movable));
        let instances = next.config.instances.clone();
        (self.sources).reconcile(&self.scheduler, Source::Config, instances);
        if let Err(error) = Handle::current().block_on(self.pools.reconfigure(&next.config.pools)) {
            warn!(%error, "limits from the admin API still replace those of the pools in the file");
        }
        let runtime = Handle::current();
        if let Err(error) = runtime.block_on(self.registrations.reconfigure_aliases(&aliases)) {
            warn!(%error, "the state file still holds aliases that the file has replaced");
        }
        (self.telemetry).set_trace_file(next.config.telemetry.trace_file.as_deref());
        logging::set_level(next.config.log.level);

        let stale = needing_restart(&self.started_with, &next.keys).join(", ");
        if !stale.is_empty() {
            warn!(keys = %stale, "these changes need a restart");
        }
        self.current = next;
        Ok(())
    }

    /// Otherwise the next start would bring back the values that the file has just replaced.
    fn forget_saved(&self, replaced: &Map<String, Value>) {
        let forgotten = (self.registrations).amend(|overlay| {
            overlay
                .settings
                .retain(|key, _| !replaced.contains_key(key))
        });
        if let Err(error) = Handle::current().block_on(forgotten) {
            warn!(%error, "a restart will bring back settings that the file has replaced");
        }
    }
}

fn hash_file(path: &Path) -> Option<u64> {
    let text = path.is_file().then(|| read_text(path).ok());
    text.flatten().as_deref().map(hash)
}

fn hash(text: &str) -> u64 {
    XxHash3_64::oneshot(text.as_bytes())
}

/// Only what the file changed, so that other settings keep what `PATCH /settings` gave them.
fn changed_settings(old: &Settings, new: &Settings) -> Map<String, Value> {
    let [Value::Object(old), Value::Object(mut new)] = [old, new].map(|all| serde_json::json!(all))
    else {
        return Map::new();
    };
    new.retain(|key, value| old.get(key) != Some(value));
    new
}

fn needing_restart(old: &Table, new: &Table) -> Vec<String> {
    let settings = serde_json::json!(Settings::default());
    let (old, new) = (leaves(old), leaves(new));
    let keys: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let is_stale = |key: &&String| match key.as_str() {
        _ if old.get(*key) == new.get(*key) => false,
        "instances" | "pools" | "aliases" | "movable" => false,
        "tenants" | "tenant_header" | "log.level" | "telemetry.trace_file" => false,
        "tls.admin" | "auth.trtllm_key" | "auth.trtllm_key_file" => true,
        // These can be replaced, but not added or taken away.
        key if key.starts_with("tls.") || key.starts_with("auth.engine_key") => {
            old.contains_key(key) != new.contains_key(key)
        }
        key if key.starts_with("auth.") => false,
        key => settings.get(key).is_none(),
    };
    keys.into_iter().filter(is_stale).cloned().collect()
}

/// Names the keys of each table in full, as in `timeouts.connect`.
fn leaves(keys: &Table) -> Table {
    let mut leaves = Table::new();
    for (name, value) in keys {
        match value.as_table().filter(|table| !table.is_empty()) {
            Some(table) => {
                let in_full =
                    |(key, value): (_, &toml::Value)| (format!("{name}.{key}"), value.clone());
                leaves.extend(table.iter().map(in_full));
            }
            None => leaves.extend([(name.clone(), value.clone())]),
        }
    }
    leaves
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_keys_that_cannot_change_live_are_named() {
        let old = "listen = 1\npolicy = 'a'\ntls.cert_file = 'a'\nqueue.max_wait = '1s'\n\
                   timeouts = {connect = '1s', stall = '1s'}";
        let new = "listen = 2\npolicy = 'b'\ntls = {cert_file = 'b', engine_ca_file = 'c'}\n\
                   timeouts = {connect = '2s', stall = '1s'}\nauth.api_key = 'k'\n\
                   instances = []\nbatch_cap = 1\nlog.level = 'debug'\n[slurm]";
        let stale = needing_restart(&old.parse().unwrap(), &new.parse().unwrap());
        let expected = "listen queue.max_wait slurm timeouts.connect tls.engine_ca_file";
        assert_eq!(stale.join(" "), expected);
    }
}
