//! A pending future's call for the task that drives its domain.

use super::{drivers::Drivers, host::Host, reactor::Answer, task::Driving};
use std::{
    sync::Arc,
    task::{Context, Waker},
};

impl Drivers {
    /// If a task is running, `poller` is exchanged for the waker that had its place.
    fn call_driver(self: &Arc<Self>, is_fresh: bool, poller: &mut Option<Waker>) -> bool {
        let host = Host::current(self.is_shared);
        let answer = self
            .reactor
            .call(host.as_ref().map(Host::id), is_fresh, poller);
        if let (Answer::Seated(seat), Some(host)) = (answer, host) {
            host.spawn(Driving::spawned(self, seat));
        }
        answer == Answer::Running
    }

    /// For a future that is about to return `Pending`, and has left its waker with a queue;
    /// `is_fresh` if none was there. False if no task drives the domain, and the future has been
    /// woken to do so itself.
    pub(crate) fn park(self: &Arc<Self>, context: &Context<'_>, is_fresh: bool) -> bool {
        let is_driven = self.call_driver(is_fresh, &mut None);
        if !is_driven {
            context.waker().wake_by_ref();
        }
        is_driven
    }

    /// Sees to it that a future that is about to return `Pending`, and that nothing will wake, is
    /// polled again: at once if no task drives the domain, and otherwise the sooner the more
    /// recently anything moved.
    pub(crate) fn keep_polling(self: &Arc<Self>, context: &Context<'_>) {
        let mut poller = Some(context.waker().clone());
        let is_driven = self.call_driver(false, &mut poller);
        if let Some(each) = poller.filter(|left| !is_driven || !left.will_wake(context.waker())) {
            Waker::wake(each);
        }
    }
}
