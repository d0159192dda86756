//! Which headers pass between a client and an engine, and Baton's own.

use std::{str::FromStr, sync::Arc};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Shared,
    client::HeaderLines,
    failure::{Failure, Fault},
};
use crate::{
    fleet::{InstanceId, Role, Target},
    protocol::is_handoff_header,
    schedule::Pins,
};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const BATON_REQUEST_ID: HeaderName = HeaderName::from_static("x-baton-request-id");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const PRIORITY: HeaderName = HeaderName::from_static("x-baton-priority");
const SESSION: HeaderName = HeaderName::from_static("x-baton-session");
const MAX_NAME_BYTES: usize = 128;

fn instance_header(role: Role) -> HeaderName {
    match role {
        Role::Encode => const { HeaderName::from_static("x-baton-encode") },
        Role::Prefill => const { HeaderName::from_static("x-baton-prefill") },
        Role::Decode => const { HeaderName::from_static("x-baton-decode") },
        Role::Hybrid => const { HeaderName::from_static("x-baton-hybrid") },
    }
}

/// Whether a header describes only the connection that it came on.
fn is_hop_by_hop(name: &str, headers: &HeaderMap) -> bool {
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
pub struct Wishes {
    pub forwarded: HeaderLines,
    pub traceparent: Option<Box<[u8]>>,
    pub pins: Pins,
    pub encode_pin: Option<InstanceId>,
    pub priority: i64,
    pub session: Option<u64>,
}

impl Wishes {
    pub fn read(headers: &HeaderMap, shared: &Shared) -> Result<Self, Failure> {
        let mut wishes = Self {
            forwarded: HeaderLines::default(),
            traceparent: None,
            pins: Pins::default(),
            encode_pin: None,
            priority: 0,
            session: None,
        };
        for (name, value) in headers {
            match name.as_str() {
                "content-encoding" => refuse_compression(value)?,
                "traceparent" => wishes.traceparent = Some(value.as_bytes().into()),
                // Replies must stay readable, so no compression is offered to the engine.
                "host" | "content-length" | "content-type" | "expect" | "accept-encoding" => {}
                "authorization" | "x-api-key" if !shared.config.forward_authorization => {}
                own if own.starts_with("x-baton-") => wishes.read_own(name, value, shared)?,
                name if is_handoff_header(name) || is_hop_by_hop(name, headers) => {}
                name => wishes.forwarded.push(name, value.as_bytes()),
            }
        }
        Ok(wishes)
    }

    fn read_own(
        &mut self,
        name: &HeaderName,
        value: &HeaderValue,
        shared: &Shared,
    ) -> Result<(), Failure> {
        if name == SESSION {
            self.session = Some(xxh3_64(value.as_bytes()));
        } else if name == PRIORITY && shared.scheduler.settings().priority_routing {
            self.priority = parsed(name, value, "an integer")?;
        } else if shared.config.allow_pinning {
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

/// Drops what must not pass from an engine's reply to the client.
pub fn clean_reply(headers: &mut HeaderMap) {
    let is_dropped = |name: &&HeaderName| {
        is_hop_by_hop(name.as_str(), headers) || name.as_str().starts_with("x-baton-")
    };
    let dropped: SmallVec<[HeaderName; 4]> = headers.keys().filter(is_dropped).cloned().collect();
    for name in dropped {
        headers.remove(name);
    }
}

/// The instances that worked on a request.
#[derive(Clone, Debug, Default)]
pub struct ServedBy(SmallVec<[Arc<Target>; 2]>);

impl ServedBy {
    pub fn add(&mut self, target: &Arc<Target>) {
        if self.0.iter().all(|known| known.instance != target.instance) {
            self.0.push(target.clone());
        }
    }

    pub fn keep_only_encoders(&mut self) {
        self.0.retain(|target| target.role == Role::Encode);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|target| self.add(target));
    }

    /// One header for each role. Several instances in a role are listed with commas.
    pub fn write(&self, headers: &mut HeaderMap) {
        for target in &self.0 {
            let name = instance_header(target.role);
            let value = match headers.get(&name) {
                Some(earlier) => HeaderValue::from_bytes(
                    &[earlier.as_bytes(), target.instance.as_bytes()].join(&b", "[..]),
                ),
                None => HeaderValue::from_bytes(target.instance.as_bytes()),
            };
            if let Ok(value) = value {
                headers.insert(name, value);
            }
        }
    }
}
