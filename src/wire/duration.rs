//! Reads the durations of the configuration, such as `"30s"`, for serde's `deserialize_with`.

use std::time::Duration;

use serde::{Deserializer, de::Error};

/// Long enough to mean "never", and short enough to add to any clock.
pub const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// From zero to ten years.
pub fn bounded<'de, D: Deserializer<'de>>(reader: D) -> Result<Duration, D::Error> {
    let duration: Duration = humantime_serde::deserialize(reader)?;
    if duration > LONGEST {
        return Err(Error::custom("expected ten years at most"));
    }
    Ok(duration)
}

/// The same as [`positive`], for a key that may be absent.
pub fn some_positive<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<Duration>, D::Error> {
    positive(reader).map(Some)
}

/// More than zero, and ten years at most.
pub fn positive<'de, D: Deserializer<'de>>(reader: D) -> Result<Duration, D::Error> {
    let duration = bounded(reader)?;
    if duration.is_zero() {
        let problem = "expected more than zero; for no limit, write \"1y\"";
        return Err(Error::custom(problem));
    }
    Ok(duration)
}
