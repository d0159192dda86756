//! A request's headers: Baton's own, and those that pass on to the engines.

use std::str::FromStr;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use twox_hash::XxHash3_64;

use crate::{
    client::HeaderLines,
    dispatch::{
        config::DispatchConfig,
        failure::{Failure, Fault},
    },
    fleet::{InstanceId, Role},
    protocol::{
        is_handoff_header,
        kv_events::{SessionIds, SessionTag},
    },
    schedule::{Pins, Scheduler},
    tenant::Tenant,
};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const BATON_REQUEST_ID: HeaderName = HeaderName::from_static("x-baton-request-id");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const PRIORITY: HeaderName = HeaderName::from_static("x-baton-priority");
const SESSION: HeaderName = HeaderName::from_static("x-baton-session");
/// Those of Claude Code, Codex and OpenCode. They reach the engine too.
const AGENTS_SESSIONS: [&str; 4] = [
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-affinity",
];
const MAX_NAME_BYTES: usize = 128;

pub fn instance_header(role: Role) -> HeaderName {
    match role {
        Role::Encode => const { HeaderName::from_static("x-baton-encode") },
        Role::Prefill => const { HeaderName::from_static("x-baton-prefill") },
        Role::Decode => const { HeaderName::from_static("x-baton-decode") },
        Role::Hybrid => const { HeaderName::from_static("x-baton-hybrid") },
    }
}

/// Whether a header describes only the connection that it came on.
pub fn is_hop_by_hop(name: &str, headers: &HeaderMap) -> bool {
    let listed = headers
        .get_all(header::CONNECTION)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || listed
        .into_iter()
        .any(|token| token.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
}

/// What a request's headers ask for. It copies from them, so that their buffer can go.
#[derive(Clone, Default)]
pub struct RequestOptions {
    pub forwarded: HeaderLines,
    pub traceparent: Option<Box<[u8]>>,
    /// The start of the client's `x-request-id`, for the log.
    pub client_id: Option<Box<str>>,
    pub pins: Pins,
    pub encode_pin: Option<InstanceId>,
    pub priority: i64,
    pub session: Option<u64>,
    /// The session id that the client gives vLLM.
    pub engine_session: Option<SessionTag>,
}

impl RequestOptions {
    pub fn read(
        headers: &HeaderMap,
        tenant: &Tenant,
        config: &DispatchConfig,
        scheduler: &Scheduler,
    ) -> Result<Self, Failure> {
        let mut options = Self {
            priority: tenant.terms.priority_for(None),
            ..Self::default()
        };
        for (name, value) in headers {
            match name.as_str() {
                "content-encoding" => refuse_compression(value)?,
                "traceparent" => options.traceparent = Some(value.as_bytes().into()),
                "x-request-id" => {
                    let id = value.to_str().unwrap_or_default();
                    options.client_id = Some(id[..id.len().min(MAX_NAME_BYTES)].into());
                }
                // Replies must stay readable, so no compression is offered to the engine.
                "host" | "content-length" | "content-type" | "expect" | "accept-encoding" => {}
                "authorization" | "x-api-key" if !config.forward_authorization => {}
                own if own.starts_with("x-baton-") => {
                    options.read_own(name, value, tenant, config, scheduler)?
                }
                name if is_handoff_header(name) || is_hop_by_hop(name, headers) => {}
                // An empty id would hide Baton's stamp.
                SessionIds::HEADER if value.is_empty() => {}
                name => {
                    if name == SessionIds::HEADER {
                        (options.engine_session).get_or_insert(SessionTag::of(value.as_bytes()));
                    }
                    if AGENTS_SESSIONS.contains(&name) {
                        options.suggest_session(value.as_bytes(), tenant);
                    }
                    options.forwarded.push(name, value.as_bytes());
                }
            }
        }
        Ok(options)
    }

    /// For a name that counts only if the request has given its session no other.
    pub fn suggest_session(&mut self, name: &[u8], tenant: &Tenant) {
        if self.session.is_none() && !name.is_empty() {
            self.session = Some(XxHash3_64::oneshot_with_seed(tenant.scope, name));
        }
    }

    fn read_own(
        &mut self,
        name: &HeaderName,
        value: &HeaderValue,
        tenant: &Tenant,
        config: &DispatchConfig,
        scheduler: &Scheduler,
    ) -> Result<(), Failure> {
        if name == SESSION {
            self.session = Some(XxHash3_64::oneshot_with_seed(
                tenant.scope,
                value.as_bytes(),
            ));
        } else if name == PRIORITY && scheduler.settings().priority_routing {
            let asked = parsed(name, value, "an integer")?;
            self.priority = tenant.terms.priority_for(Some(asked));
        } else if config.allow_pinning {
            let pin = match Role::ALL
                .into_iter()
                .find(|&role| instance_header(role) == name)
            {
                Some(Role::Encode) => &mut self.encode_pin,
                Some(Role::Prefill) => &mut self.pins.prefill,
                Some(Role::Decode) => &mut self.pins.decode,
                Some(Role::Hybrid) => &mut self.pins.hybrid,
                None => return Ok(()),
            };
            *pin = Some(parsed(name, value, "an instance id")?);
        }
        Ok(())
    }
}

fn parsed<T: FromStr>(
    name: &HeaderName,
    value: &HeaderValue,
    expected: &str,
) -> Result<T, Failure> {
    let parsed = str::from_utf8(value.as_bytes())
        .ok()
        .and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| {
        Failure::bad_request(
            "invalid_header",
            format!("the {name} header must be {expected}"),
        )
    })
}

fn refuse_compression(encoding: &HeaderValue) -> Result<(), Failure> {
    if encoding.is_empty() || encoding.as_bytes().eq_ignore_ascii_case(b"identity") {
        return Ok(());
    }
    let message =
        "compressed request bodies are not supported: send the body without a Content-Encoding";
    Err(Failure::new(
        Fault::Client,
        StatusCode::UNSUPPORTED_MEDIA_TYPE,
        "unsupported_encoding",
        message,
    ))
}

/// The name that a client gives its request.
pub fn request_name(headers: &HeaderMap) -> Result<Option<&str>, Failure> {
    let Some(name) = headers
        .get(BATON_REQUEST_ID)
        .filter(|name| !name.is_empty())
    else {
        return Ok(None);
    };
    let name = name
        .to_str()
        .ok()
        .filter(|name| name.len() <= MAX_NAME_BYTES && !name.contains('\t'));
    name.map(Some).ok_or_else(|| {
        let message = format!("the {BATON_REQUEST_ID} header must be at most {MAX_NAME_BYTES} printable ASCII characters");
        Failure::bad_request("invalid_header", message)
    })
}
