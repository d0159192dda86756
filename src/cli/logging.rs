//! Logs on standard error, as text or JSON.

use std::{
    env,
    io::{self, IsTerminal},
    sync::OnceLock,
};

use serde::{Deserialize, Deserializer, de::Error};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, Registry, filter::Targets, fmt, prelude::*, reload};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    #[serde(deserialize_with = "level")]
    pub level: LevelFilter,
    pub format: LogFormat,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self {
            level: LevelFilter::INFO,
            format: LogFormat::Text,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum LogFormat {
    Text,
    Json,
}

impl TryFrom<String> for LogFormat {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(format!("unknown format {name:?}: expected text or json")),
        }
    }
}

fn level<'de, D: Deserializer<'de>>(reader: D) -> Result<LevelFilter, D::Error> {
    let name = String::deserialize(reader)?;
    // tracing's own parser reads an empty name as `error`.
    match name.to_ascii_lowercase().as_str() {
        "off" => Ok(LevelFilter::OFF),
        "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" => Ok(LevelFilter::TRACE),
        _ => Err(Error::custom(format!(
            "unknown level {name:?}: expected off, error, warn, info, debug or trace"
        ))),
    }
}

/// Only the first call in a process has an effect.
pub fn init(config: &LogConfig) {
    let (filter, handle) = reload::Layer::new(filter(config.level));
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
    // Reporting a failed write would panic when standard error is closed.
    let lines = fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false);
    let lines = match config.format {
        LogFormat::Text => lines.with_target(false).with_ansi(colour).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    if Registry::default()
        .with(filter)
        .with(lines)
        .try_init()
        .is_ok()
    {
        FILTER.get_or_init(|| handle);
    }
}

pub fn set_level(level: LevelFilter) {
    if let Some(handle) = FILTER.get() {
        // This fails only once the subscriber is gone, and the global one never is.
        let _ = handle.reload(filter(level));
    }
}

/// Libraries stay at warnings, because their debug output can hold headers and bodies.
fn filter(level: LevelFilter) -> Targets {
    Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_default(level.min(LevelFilter::WARN))
}
