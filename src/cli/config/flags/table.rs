//! Every flag of `baton serve`, in the order of its help.

use crate::{fleet::Role, protocol::Protocol, schedule::Policy};

pub struct Flag {
    pub name: &'static str,
    pub variable: &'static str,
    pub value_name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
}

/// What a flag's value is, and the key of the file that it stands for.
#[derive(Clone, Copy)]
pub enum Kind {
    ConfigFile,
    AnyKey,
    Instances(Role),
    Text(&'static str),
    Choice(&'static str, fn() -> Vec<&'static str>),
    Path(&'static str),
    Switch(&'static str),
    Secrets(&'static str),
}

pub const HEADINGS: [(&str, &[Flag]); 6] = [
    ("Configuration", CONFIGURATION),
    ("Engines", ENGINES),
    ("Routing", ROUTING),
    ("Listeners", LISTENERS),
    (
        "Security (other users can see flags, so prefer variables or files for secrets)",
        SECURITY,
    ),
    ("Logs", LOGS),
];

const CONFIGURATION: &[Flag] = &[
    Flag {
        name: "config",
        variable: "BATON_CONFIG",
        value_name: "FILE",
        kind: Kind::ConfigFile,
        help: "A TOML file, reloaded when it changes or on SIGHUP",
    },
    Flag {
        name: "set",
        variable: "BATON_SET",
        value_name: "KEY=VALUE",
        kind: Kind::AnyKey,
        help: "Any key of the file, such as timeouts.connect=1s; repeatable",
    },
];

const ENGINES: &[Flag] = &[
    Flag {
        name: "prefill",
        variable: "BATON_PREFILL",
        value_name: "URL",
        kind: Kind::Instances(Role::Prefill),
        help: "A prefill engine, as URL[,bootstrap_port=PORT][,ranks=COUNT]; repeatable",
    },
    Flag {
        name: "decode",
        variable: "BATON_DECODE",
        value_name: "URL",
        kind: Kind::Instances(Role::Decode),
        help: "A decode engine; repeatable",
    },
    Flag {
        name: "hybrid",
        variable: "BATON_HYBRID",
        value_name: "URL",
        kind: Kind::Instances(Role::Hybrid),
        help: "An engine that serves whole requests; repeatable",
    },
    Flag {
        name: "encode",
        variable: "BATON_ENCODE",
        value_name: "URL",
        kind: Kind::Instances(Role::Encode),
        help: "An engine that encodes images and video; repeatable",
    },
    Flag {
        name: "protocol",
        variable: "BATON_PROTOCOL",
        value_name: "NAME",
        kind: Kind::Choice("protocol", || {
            [&["auto"][..], &Protocol::ALL.map(Protocol::name)].concat()
        }),
        help: "How KV moves from prefill to decode [default: auto]",
    },
    Flag {
        name: "callback-url",
        variable: "BATON_CALLBACK_URL",
        value_name: "URL",
        kind: Kind::Text("callback_url"),
        help: "Where vllm-layerwise engines reach this router's inference listener",
    },
];

const ROUTING: &[Flag] = &[
    Flag {
        name: "policy",
        variable: "BATON_POLICY",
        value_name: "NAME",
        kind: Kind::Choice("policy", || Policy::ALL.map(Policy::name).into()),
        help: "How an engine is chosen [default: cache-aware]",
    },
    Flag {
        name: "allow-pinning",
        variable: "BATON_ALLOW_PINNING",
        value_name: "BOOL",
        kind: Kind::Switch("allow_pinning"),
        help: "Let clients choose instances with x-baton-prefill and its like",
    },
    Flag {
        name: "state-file",
        variable: "BATON_STATE_FILE",
        value_name: "FILE",
        kind: Kind::Path("state_file"),
        help: "Keep changes made through the admin API across restarts",
    },
    Flag {
        name: "share-state",
        variable: "BATON_SHARE_STATE",
        value_name: "URL",
        kind: Kind::Text("share_state"),
        help: "Share load and registrations with replicas through redis://HOST:PORT",
    },
];

const LISTENERS: &[Flag] = &[
    Flag {
        name: "listen",
        variable: "BATON_LISTEN",
        value_name: "ADDRESS",
        kind: Kind::Text("listen"),
        help: "For inference; port 0 picks a free one [default: 127.0.0.1:8800]",
    },
    Flag {
        name: "admin-listen",
        variable: "BATON_ADMIN_LISTEN",
        value_name: "ADDRESS",
        kind: Kind::Text("admin_listen"),
        help: "For probes, metrics, the admin API and the dashboard [default: 127.0.0.1:8801]",
    },
    Flag {
        name: "tls-cert",
        variable: "BATON_TLS_CERT",
        value_name: "FILE",
        kind: Kind::Path("tls.cert_file"),
        help: "Serve HTTPS with this PEM certificate chain",
    },
    Flag {
        name: "tls-key",
        variable: "BATON_TLS_KEY",
        value_name: "FILE",
        kind: Kind::Path("tls.key_file"),
        help: "The certificate's PEM private key",
    },
];

const SECURITY: &[Flag] = &[
    Flag {
        name: "api-key",
        variable: "BATON_API_KEY",
        value_name: "KEY",
        kind: Kind::Secrets("auth.api_key"),
        help: "Require clients to send this key; repeatable",
    },
    Flag {
        name: "api-key-file",
        variable: "BATON_API_KEY_FILE",
        value_name: "FILE",
        kind: Kind::Path("auth.api_key_file"),
        help: "Read client keys from a file, one a line",
    },
    Flag {
        name: "admin-token",
        variable: "BATON_ADMIN_TOKEN",
        value_name: "TOKEN",
        kind: Kind::Secrets("auth.admin_token"),
        help: "Require this token for admin changes and request records",
    },
    Flag {
        name: "admin-token-file",
        variable: "BATON_ADMIN_TOKEN_FILE",
        value_name: "FILE",
        kind: Kind::Path("auth.admin_token_file"),
        help: "Read the admin token from a file",
    },
    Flag {
        name: "allow-open-admin",
        variable: "BATON_ALLOW_OPEN_ADMIN",
        value_name: "BOOL",
        kind: Kind::Switch("auth.allow_open_admin"),
        help: "With no token, open the whole admin API beyond loopback (trusted networks only)",
    },
    Flag {
        name: "engine-key",
        variable: "BATON_ENGINE_KEY",
        value_name: "KEY",
        kind: Kind::Text("auth.engine_key"),
        help: "Send this key to engines, also with probes",
    },
    Flag {
        name: "engine-key-file",
        variable: "BATON_ENGINE_KEY_FILE",
        value_name: "FILE",
        kind: Kind::Path("auth.engine_key_file"),
        help: "Read the engines' key from a file",
    },
    Flag {
        name: "engine-ca",
        variable: "BATON_ENGINE_CA",
        value_name: "FILE",
        kind: Kind::Path("tls.engine_ca_file"),
        help: "Check https:// engines against these PEM roots, not the system's",
    },
];

const LOGS: &[Flag] = &[
    Flag {
        name: "log-level",
        variable: "BATON_LOG_LEVEL",
        value_name: "LEVEL",
        kind: Kind::Choice("log.level", || {
            vec!["off", "error", "warn", "info", "debug", "trace"]
        }),
        help: "The least severe level to log [default: info]",
    },
    Flag {
        name: "log-format",
        variable: "BATON_LOG_FORMAT",
        value_name: "FORMAT",
        kind: Kind::Choice("log.format", || vec!["text", "json"]),
        help: "How lines on standard error are written [default: text]",
    },
];

pub fn flags() -> impl Iterator<Item = &'static Flag> {
    HEADINGS.into_iter().flat_map(|(_, flags)| flags)
}
