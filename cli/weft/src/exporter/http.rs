//! Serves the latest sample over HTTP. The size of a request, the length of a connection and the
//! number of connections are all limited.

use std::convert::Infallible;
use std::net;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

/// How long a connection may last. Each connection serves one request.
const CONNECTION_TIME: Duration = Duration::from_secs(5);
const MOST_CONNECTIONS: usize = 256;
const MOST_REQUEST_BYTES: usize = 16 << 10;
/// The pause after an `accept` has failed, as it does while descriptors are short.
const BACK_OFF: Duration = Duration::from_millis(100);
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Serves requests for ever. It returns only if the server cannot start.
pub fn serve(listener: net::TcpListener, latest: watch::Receiver<String>) -> Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            let place = Arc::clone(&places).acquire_owned().await?;
            let Ok((stream, _)) = listener.accept().await else {
                sleep(BACK_OFF).await;
                continue;
            };
            let latest = latest.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&request, &latest)))
            });
            let mut server = http1::Builder::new();
            server.keep_alive(false).half_close(true).max_buf_size(MOST_REQUEST_BYTES);
            let connection = server.serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { drop((timeout(CONNECTION_TIME, connection).await, place)) });
        }
    })
}

fn answer<B>(request: &Request<B>, latest: &watch::Receiver<String>) -> Response<String> {
    let pointer = || "Weft's metrics are at /metrics.\n".to_owned();
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, latest.borrow().clone()),
        (&Method::GET | &Method::HEAD, "/") => (StatusCode::OK, pointer()),
        (&Method::GET | &Method::HEAD, _) => (StatusCode::NOT_FOUND, pointer()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, pointer()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
