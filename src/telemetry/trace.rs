//! W3C trace context: the ids of one request's spans, and the `traceparent` header.

/// Which requests are traced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    /// Whether a client's `traceparent` decides for its request.
    pub follows_parent: bool,
    pub ratio: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trace {
    pub id: u128,
    /// The client's span.
    pub parent: Option<u64>,
    request_span: u64,
}

impl Trace {
    /// `None` if the request is not sampled. A malformed header counts as none.
    pub fn start(traceparent: Option<&str>, sampler: Sampler) -> Option<Self> {
        let parent = traceparent.and_then(parse);
        let is_sampled = match parent {
            Some((.., is_sampled)) if sampler.follows_parent => is_sampled,
            _ => fastrand::f64() < sampler.ratio,
        };
        is_sampled.then(|| Self {
            id: parent.map_or_else(|| fastrand::u128(1..), |(id, ..)| id),
            parent: parent.map(|(_, span, _)| span),
            request_span: fastrand::u64(1..u64::MAX - u64::from(u32::MAX)),
        })
    }

    /// The span of a step of the timeline, or without one the request's own.
    pub fn span(&self, step: Option<usize>) -> u64 {
        self.request_span + step.map_or(0, |step| step as u64 + 1)
    }

    pub fn header(&self, step: Option<usize>) -> String {
        format!("00-{:032x}-{:016x}-01", self.id, self.span(step))
    }
}

/// The trace id, the parent's span id and the sampled flag.
fn parse(header: &str) -> Option<(u128, u64, bool)> {
    let mut fields = header.trim().split('-');
    let mut field = |digits: usize| {
        let is_valid =
            |text: &&str| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(fields.next().filter(is_valid)?, 16).ok()
    };
    let (version, id, span, flags) = (field(2)?, field(32)?, field(16)?, field(2)?);
    // Later versions may add fields.
    let is_complete = version > 0 || fields.next().is_none();
    (is_complete && version < 0xff && id != 0 && span != 0).then_some((
        id,
        span as u64,
        flags & 1 == 1,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0af7651916cd43dd8448eb211c80319c";

    fn start(header: &str, ratio: f64) -> Option<Trace> {
        let follows_parent = true;
        Trace::start(
            Some(header),
            Sampler {
                follows_parent,
                ratio,
            },
        )
    }

    #[test]
    fn the_parents_sampled_flag_beats_the_ratio() {
        let trace = start(&format!("00-{ID}-00000000000000ff-01"), 0.0).unwrap();
        assert_eq!(trace.parent, Some(0xff));
        assert!(trace.header(Some(0)).starts_with(&format!("00-{ID}-")));

        assert_eq!(start(&format!("00-{ID}-00000000000000ff-00"), 1.0), None);
    }

    #[test]
    fn a_malformed_header_starts_a_new_trace() {
        for header in [
            "nonsense".to_owned(),
            format!("00-{ID}-0000000000000000-01"),
            format!("00-{ID}-+0000000000000ff-01"),
            format!("ff-{ID}-00000000000000ff-01"),
            format!("00-{ID}-00000000000000ff-01-more"),
        ] {
            assert_eq!(start(&header, 1.0).unwrap().parent, None, "{header}");
        }
    }
}
