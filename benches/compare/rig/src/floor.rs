//! The least that a hyper proxy can do for two legs: no parsing, routing, health or metrics.
//! Its decode leg carries no real hand-off.

use std::net::Ipv4Addr;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, Uri, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::TcpListener;

use crate::{
    Result,
    client::{Http, chat_url, http},
};

/// Stands in for the body of a readiness probe, which has none.
const PROBE: &[u8] = br#"{"messages":[{"content":"x"}],"stream":true}"#;

#[derive(Deserialize)]
pub struct Options {
    port: u16,
    prefill_port: u16,
    decode_port: u16,
}

pub async fn serve(options: Options) -> Result<()> {
    let http = http();
    let legs: [Uri; 2] = [
        chat_url(options.prefill_port).parse()?,
        chat_url(options.decode_port).parse()?,
    ];
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await?;
    loop {
        let (tcp, _) = listener.accept().await?;
        tcp.set_nodelay(true)?;
        let (http, legs) = (http.clone(), legs.clone());
        let service = service_fn(move |request| forward(http.clone(), legs.clone(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(tcp), service));
    }
}

async fn forward(
    http: Http,
    [prefill, decode]: [Uri; 2],
    request: Request<Incoming>,
) -> Result<Response<Incoming>> {
    let body = request.into_body().collect().await?.to_bytes();
    let body = if body.is_empty() {
        Bytes::from_static(PROBE)
    } else {
        body
    };
    let opening = body
        .strip_suffix(b"true}")
        .ok_or("the body must end with \"stream\":true")?;
    let whole = [opening, br#"false,"kv_transfer_params":{}}"#].concat();
    http.request(Request::post(prefill).body(Full::from(whole))?)
        .await?
        .collect()
        .await?;
    Ok(http
        .request(Request::post(decode).body(Full::new(body))?)
        .await?)
}
