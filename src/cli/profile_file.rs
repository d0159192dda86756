//! Reads an engine profile, for `baton replay` and `baton sim`.

use std::path::Path;

use anyhow::Context;

use super::text_file::read_text;
use crate::sim::replay::Profile;

/// It is not validated, since flags may yet replace some of its values.
pub fn read_profile(path: &Path) -> anyhow::Result<Profile> {
    toml::from_str(&read_text(path)?)
        .with_context(|| format!("cannot read the profile {}", path.display()))
}
