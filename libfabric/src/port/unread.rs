//! Receives the unread messages of an endpoint that is about to close, for a provider that
//! `discards_into_sender`.
#![allow(unsafe_code)]

use super::{inner::PortInner, limits::Limits, spec::Spec};
use crate::{
    engine::WhenFull, ffi::request::Verb, memory::Segments, provider::shm::unread::MOST,
    sync::Threading,
};

pub(super) fn receive_verbs(limits: &Limits) -> impl Iterator<Item = Verb> {
    [Verb::Receive, Verb::TaggedReceive]
        .into_iter()
        .filter(|&verb| limits.of_verb(verb).is_available)
}

impl<M: Threading> PortInner<M> {
    /// The process must be usable.
    pub(super) fn swallow_unread(&self) {
        if self.info.quirks().discards_into_sender
            && self.sink.iov_len > 0
            && !self.process.is_exiting()
        {
            for verb in receive_verbs(&self.limits) {
                _ = (0..MOST).all(|_| self.swallow(verb));
            }
        }
    }

    /// False if no message was there.
    fn swallow(&self, verb: Verb) -> bool {
        let spec = Spec {
            verb,
            ignore: if verb == Verb::Receive { 0 } else { u64::MAX },
            ..Spec::default()
        };
        // SAFETY: there is no buffer; the message goes to the sink.
        let Ok(Some(token)) =
            (unsafe { self.start(spec, None, Segments::new(), WhenFull::Refuse) })
        else {
            return false;
        };
        self.receive.queue.with(|state| {
            state.drain();
            if !state.is_released(token) {
                state.cancel(token);
                state.drain();
                state.cancel_again(token);
            }
            let is_over = state.is_released(token);
            let was_there = !state.is_cancelled(token);
            if is_over {
                state.dismiss(token, true)
            } else {
                state.adopt(token, None, true)
            }
            was_there
        })
    }
}
