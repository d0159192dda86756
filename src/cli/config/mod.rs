//! The router's whole configuration, from flags, `BATON_*` variables and a TOML file.

mod aliases;
mod auth;
mod flag_value;
mod flags;
mod layers;
mod lists;
mod load;
mod schema;
mod tenants;
mod tls;
mod validate;
mod values;

pub use self::{
    auth::Secret,
    flags::SharedFlags,
    load::{ConfigArgs, Loaded},
    schema::{Config, ShutdownConfig},
};
