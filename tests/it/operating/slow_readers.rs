//! Only a client that reads nothing is cut off, however much waits for it.
//!
//! Time runs at a tenth of the real scale: 150 kB/s for a time-out of 6 s is 15 kB/s for 60 s.

use std::time::Duration;

use baton::internals::server::ConnectionConfig;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy, duplex, split},
    net::TcpSocket,
    time::sleep,
};

use super::toy_server::{LARGE, Server, get};
use crate::harness::{use_virtual_time, within};

const TIMEOUT: Duration = Duration::from_secs(6);
const SIP: usize = 15_000;
const BETWEEN_SIPS: Duration = Duration::from_millis(100);

fn impatient(config: &mut ConnectionConfig) {
    (config.write_timeout, config.idle_timeout) = (TIMEOUT, TIMEOUT);
}

async fn slow_link(server: &Server) -> DuplexStream {
    let socket = TcpSocket::new_v4().unwrap();
    // The kernel goes by real time, in which this reader is fast, and would enlarge the buffer.
    socket.set_recv_buffer_size(128 << 10).unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut from_server, mut to_server) =
        socket.connect(server.address).await.unwrap().into_split();
    let (client, link) = duplex(SIP);
    let (mut from_client, mut to_client) = split(link);
    tokio::spawn(async move { copy(&mut from_client, &mut to_server).await });
    tokio::spawn(async move {
        let mut sip = vec![0; SIP];
        while let Ok(length @ 1..) = from_server.read(&mut sip).await
            && to_client.write_all(&sip[..length]).await.is_ok()
        {
            sleep(BETWEEN_SIPS).await;
        }
    });
    client
}

async fn is_cut_only_once_it_stops(
    server: &Server,
    mut client: impl AsyncRead + AsyncWrite + Unpin,
) {
    client
        .write_all(b"GET /endless HTTP/1.1\r\n\r\n")
        .await
        .unwrap();

    let mut nowhere = tokio::io::sink();
    let reading = tokio::time::timeout(TIMEOUT * 2, copy(&mut client, &mut nowhere));
    assert!(reading.await.is_err());
    assert!(!server.toy.dropped.is_cancelled(), "cut while reading");

    within(server.toy.dropped.cancelled()).await;
}

#[tokio::test]
async fn a_slow_reader_keeps_its_stream() {
    use_virtual_time();
    let server = Server::start(impatient);

    is_cut_only_once_it_stops(&server, slow_link(&server).await).await;
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn a_slow_reader_keeps_its_stream_over_tls() {
    use_virtual_time();
    let (tls, connector) = super::tls::server_and_client();
    let server = Server::with_tls(Some(tls), impatient);

    let session = connector.connect("127.0.0.1".try_into().unwrap(), slow_link(&server).await);

    is_cut_only_once_it_stops(&server, within(session).await.unwrap()).await;
}

#[tokio::test]
async fn http2_streams_that_share_a_slow_link_all_go_on() {
    use_virtual_time();
    let server = Server::start(impatient);
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_connection_window_size(1 << 30);
    let link = TokioIo::new(slow_link(&server).await);
    let (mut client, connection) = builder.handshake::<_, Empty<Bytes>>(link).await.unwrap();
    tokio::spawn(connection);

    // So many that each stream's turn comes less often than the time-out.
    for _ in 0..400 {
        let reply = client.send_request(get("/endless"));
        tokio::spawn(async move { reply.await?.collect().await });
    }
    sleep(TIMEOUT * 3).await;

    assert!(server.toy.began.is_cancelled() && !server.toy.dropped.is_cancelled());
}

#[tokio::test]
async fn a_large_piece_reaches_an_http2_client_that_grants_credit_slowly() {
    use_virtual_time();
    let server = Server::start(impatient);
    let mut client = server.http2().await;

    let mut body = client
        .send_request(get("/large"))
        .await
        .unwrap()
        .into_body();
    let mut received = 0;
    while let Some(frame) = within(body.frame()).await {
        let length = frame.unwrap().into_data().unwrap().len();
        received += length;
        sleep(BETWEEN_SIPS * length as u32 / SIP as u32).await;
    }

    assert_eq!(received, LARGE);
    assert_eq!(client.send_request(get("/")).await.unwrap().status(), 200);
}
