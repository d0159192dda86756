//! The layer that finds a request's tenant, by its API key or by the header of a trusted gateway.

use std::{
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::Either;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tower::Service;

use crate::{
    dispatch::{ReplyBody, error_response},
    server::access::presented_keys,
    tenant::{Directory, Tenant, Tenants, check_name},
    wire::{ErrorBody, ErrorShape},
};

/// Where Anthropic's clients put their key.
const API_KEY_HEADER: &str = "x-api-key";

/// llm-d's header for the tenant, under its present name and its older one.
static FAIRNESS_HEADERS: [HeaderName; 2] = [
    HeaderName::from_static("x-llm-d-inference-fairness-id"),
    HeaderName::from_static("x-gateway-inference-fairness-id"),
];

const WRONG_KEY: ErrorBody<'static> = ErrorBody {
    status: StatusCode::UNAUTHORIZED,
    code: "invalid_api_key",
    param: None,
    message: "the API key is wrong",
};

const NO_KEY: ErrorBody<'static> = ErrorBody {
    code: "missing_api_key",
    message: "an API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
    ..WRONG_KEY
};

const BAD_NAME: ErrorBody<'static> = ErrorBody {
    status: StatusCode::BAD_REQUEST,
    code: "invalid_header",
    param: None,
    message: "the header that names the tenant must come once, with at most 64 bytes of UTF-8 and no control characters",
};

pub enum Caller {
    Tenant(Arc<Tenant>),
    /// Only on a public route.
    Anonymous {
        sees_models: bool,
    },
}

#[derive(Clone)]
pub struct Authenticate<S> {
    pub inner: S,
    pub tenants: Tenants,
    pub is_public: fn(&Request<Incoming>) -> bool,
}

impl<S> Service<Request<Incoming>> for Authenticate<S>
where
    S: Service<(Caller, Request<Incoming>), Response = Response<ReplyBody>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Incoming>) -> Self::Future {
        let directory = self.tenants.current();
        let caller = match identify(&directory, request.headers_mut()) {
            Ok(tenant) => Caller::Tenant(tenant),
            Err(_) if (self.is_public)(&request) => Caller::Anonymous {
                sees_models: !directory.hides_models,
            },
            Err(error) => return Either::Right(ready(Ok(refuse(request.uri().path(), error)))),
        };
        Either::Left(self.inner.call((caller, request)))
    }
}

fn refuse(path: &str, error: ErrorBody<'_>) -> Response<ReplyBody> {
    let mut response = error_response(error, ErrorShape::for_path(path));
    if response.status() == StatusCode::UNAUTHORIZED {
        let challenge = HeaderValue::from_static("Bearer");
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, challenge);
    }
    response
}

/// A tenant's own key decides, whatever the header says. Keys and the header are the router's
/// business, so they are removed before any engine can see them.
fn identify(
    directory: &Directory,
    headers: &mut HeaderMap,
) -> Result<Arc<Tenant>, ErrorBody<'static>> {
    let mut key_owner = None;
    if directory.has_keys() {
        key_owner = owner_of_key(directory, headers)?;
        headers.remove(header::AUTHORIZATION);
        headers.remove(API_KEY_HEADER);
    }
    let Some(name_header) = &directory.header else {
        return Ok(key_owner.unwrap_or(&directory.default).clone());
    };
    let has_other_name = FAIRNESS_HEADERS.contains(name_header);
    let other_name = (FAIRNESS_HEADERS.iter()).find(|it| has_other_name && *it != name_header);
    let given = other_name.filter(|_| !headers.contains_key(name_header));
    let tenant = match key_owner {
        Some(tenant) => tenant.clone(),
        None => match name_in(headers, given.unwrap_or(name_header))? {
            "" => directory.default.clone(),
            name => directory.named(name),
        },
    };
    for name in other_name.into_iter().chain([name_header]) {
        headers.remove(name);
    }
    Ok(tenant)
}

/// One valid key is enough. A plain key has no owner.
fn owner_of_key<'a>(
    directory: &'a Directory,
    headers: &HeaderMap,
) -> Result<Option<&'a Arc<Tenant>>, ErrorBody<'static>> {
    let mut keys = presented_keys(headers, API_KEY_HEADER).peekable();
    keys.peek().ok_or(NO_KEY)?;
    let owners = keys.filter_map(|key| directory.owner_of(key));
    owners.reduce(Option::or).ok_or(WRONG_KEY)
}

/// Of two values, one may be the client's own that the gateway has passed on.
fn name_in<'a>(headers: &'a HeaderMap, header: &HeaderName) -> Result<&'a str, ErrorBody<'static>> {
    let mut values = headers.get_all(header).iter();
    let name = values.next().map_or(&[][..], |value| value.as_bytes());
    match str::from_utf8(name).map(str::trim) {
        Ok(name) if values.next().is_none() && (name.is_empty() || check_name(name).is_ok()) => {
            Ok(name)
        }
        _ => Err(BAD_NAME),
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;

    #[test]
    fn a_name_may_be_in_any_script_but_must_be_utf8() {
        let header = HeaderName::from_static("x-team");
        let read = |bytes: &[u8]| {
            let value = HeaderValue::from_bytes(bytes).unwrap();
            let headers = HeaderMap::from_iter([(header.clone(), value)]);
            name_in(&headers, &header).ok().map(str::to_owned)
        };
        assert_eq!(read("\u{e9}quipe".as_bytes()).unwrap(), "\u{e9}quipe");
        assert_eq!(read(b"\xe9quipe"), None);
    }
}
