//! Counts a request as open on its connection from its headers to the end of its reply.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{HeaderValue, Response, Version, header};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::{activity::Activity, stream_stall};

struct OpenRequest {
    activity: Arc<Activity>,
    multiplexed: bool,
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.activity.request_ended();
    }
}

pin_project! {
    pub struct TrackedReply<F> {
        #[pin]
        reply: F,
        open: Option<OpenRequest>,
        is_last: bool,
    }
}

impl<F> TrackedReply<F> {
    /// `is_last` says that the connection closes after this reply.
    pub fn new(reply: F, activity: Arc<Activity>, version: Version, is_last: bool) -> Self {
        let multiplexed = version == Version::HTTP_2;
        activity.request_began(multiplexed);
        Self {
            reply,
            open: Some(OpenRequest {
                activity,
                multiplexed,
            }),
            is_last: is_last && !multiplexed,
        }
    }
}

impl<F, B> Future for TrackedReply<F>
where
    F: Future<Output = Result<Response<B>, Infallible>>,
{
    type Output = Result<Response<TrackedBody<B>>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Ok(mut response) = ready!(this.reply.poll(cx));
        if *this.is_last {
            let close = HeaderValue::from_static("close");
            response.headers_mut().insert(header::CONNECTION, close);
        }
        let open = this.open.take();
        Poll::Ready(Ok(response.map(|body| TrackedBody { body, open })))
    }
}

pin_project! {
    pub struct TrackedBody<B> {
        #[pin]
        body: B,
        open: Option<OpenRequest>,
    }
}

impl<B: Body> Body for TrackedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let frame = this.body.poll_frame(cx);
        if this.open.as_ref().is_some_and(|open| open.multiplexed) {
            stream_stall::note_poll(frame.is_ready());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
