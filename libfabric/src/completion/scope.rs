//! Operations on borrowed buffers.

use super::{Op, op::release};
use crate::{
    domain::Domain,
    engine::{
        Queue,
        slot::{Phase, Token},
    },
    progress::wait::Wait,
    sync::{Handle, Local, Shared, Threading},
    take::TakeIf,
};
use std::{
    any::Any,
    cell::{Cell, RefCell},
    fmt,
    marker::PhantomData,
    time::Duration,
};

/// How long a cancelled operation gets to end, before its endpoint is closed.
const PATIENCE: Duration = Duration::from_secs(2);
const FIRST_SWEEP: usize = 64;

/// Lets operations borrow their buffers; see [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    shared: Posted<Shared>,
    local: Posted<Local>,
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

type Record<M> = (Handle<Queue<M>, M>, Token);

/// A scope's operations in one threading mode.
struct Posted<M: Threading> {
    ops: RefCell<Vec<Record<M>>>,
    sweep_at: Cell<usize>,
}

/// Runs `f`, in which `post_in` starts operations on borrowed buffers. It returns, or unwinds, only
/// when the provider is done with all of them.
///
/// At the end, receives that are still open are cancelled, and transmits are waited for. If the
/// scope is unwinding, those are cancelled too. An operation that has not ended two seconds after
/// being cancelled has its endpoint closed. Where the provider cannot close over it, as shm cannot
/// over a send whose receiver has gone, that blocks for ever.
///
/// ```
/// use libfabric::{Domain, Endpoint, Hints, scope};
///
/// let endpoint = Endpoint::open(&Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?)?;
/// let itself = endpoint.insert(&endpoint.address()?)?;
/// let mut row = [1.0, 2.0, 0.0, 0.0];
/// let (edge, halo) = row.split_at_mut(2);
/// scope(|s| {
///     let incoming = endpoint.recv(halo).post_in(s)?;
///     endpoint.send(itself, &*edge).post_in(s)?.wait()?;
///     incoming.wait().map(drop)
/// })?;
/// assert_eq!(row, [1.0, 2.0, 1.0, 2.0]);
/// # Ok::<(), libfabric::Error>(())
/// ```
pub fn scope<'env, R>(f: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R) -> R {
    struct End<'a>(&'a Posted<Shared>, &'a Posted<Local>, bool);
    impl Drop for End<'_> {
        fn drop(&mut self) {
            if !self.2 {
                await_transmits_together(self.0, self.1);
            }
            // Dropping a buffer can post more.
            while self.0.end(self.2) | self.1.end(self.2) {}
        }
    }
    let scope = Scope {
        shared: Posted::new(),
        local: Posted::new(),
        lifetimes: PhantomData,
    };
    let mut end = End(&scope.shared, &scope.local, true);
    let result = f(&scope);
    end.2 = false;
    drop(end);
    result
}

/// A wait for one operation moves only its own domain, and its receiver may be in another of this
/// scope.
fn await_transmits_together(shared: &Posted<Shared>, local: &Posted<Local>) {
    let shared_domains = shared.domains();
    let local_domains = local.domains();
    if shared_domains.len() + local_domains.len() < 2 {
        return;
    }
    let domains = shared_domains
        .iter()
        .map(|domain| &*domain.0)
        .chain(local_domains.iter().map(|domain| &*domain.0));
    let mut wait = Wait::on_timer(None);
    let mut shared_ops = shared.ops.borrow().clone();
    let mut local_ops = local.ops.borrow().clone();
    while awaits_transmit(&mut shared_ops) || awaits_transmit(&mut local_ops) {
        wait.idle(
            false,
            domains.clone().map(|domain| (&*domain.drivers, None)),
        );
    }
}

/// Whether any of `ops` is a transmit that is under way and wanted. It forgets those that it finds
/// not to be.
fn awaits_transmit<M: Threading>(ops: &mut Vec<Record<M>>) -> bool {
    let is_awaited = |(queue, token): &Record<M>| {
        queue.process.is_usable()
            && queue.briefly(|state| {
                matches!(state.phase(*token), Phase::Queued | Phase::Submitted)
                    && !state.is_receive(*token)
                    && !state.is_cancelled(*token)
            })
    };
    while ops.take_next_if(|op| !is_awaited(op)).is_some() {}
    !ops.is_empty()
}

impl Scope<'_, '_> {
    /// Runs no users' code before the operation is on record.
    pub(crate) fn record<T, M: Threading>(&self, op: &Op<T, M>) {
        let Some((queue, token)) = op.pending() else {
            return;
        };
        let lists: [&dyn Any; 2] = [&self.shared, &self.local];
        let posted: &Posted<M> = lists
            .into_iter()
            .find_map(<dyn Any>::downcast_ref)
            .expect("there are two modes");
        queue.briefly(|state| state.mark_scoped(token));
        posted.ops.borrow_mut().push((queue.clone(), token));
        if posted.ops.borrow().len() >= posted.sweep_at.get() {
            posted.sweep();
        }
    }
}

impl<M: Threading> Posted<M> {
    fn new() -> Self {
        Self {
            ops: RefCell::default(),
            sweep_at: Cell::new(FIRST_SWEEP),
        }
    }

    fn domains(&self) -> Vec<Domain<M>> {
        let mut domains: Vec<Domain<M>> = Vec::new();
        for (queue, _) in self
            .ops
            .borrow()
            .iter()
            .filter(|(queue, _)| queue.process.is_usable())
        {
            if !domains.iter().any(|known| known.0.is(&queue.domain.0)) {
                domains.push(queue.domain.clone());
            }
        }
        domains
    }

    /// Forgets the operations that are released, so that a long scope does not grow.
    fn sweep(&self) {
        let mut ops = self.ops.take();
        ops.retain(|(queue, token)| {
            queue.process.is_usable() && !queue.with(|state| state.leave_scope(*token))
        });
        self.sweep_at.set(FIRST_SWEEP.max(2 * ops.len()));
        self.ops.borrow_mut().append(&mut ops);
    }

    /// False if there was nothing to wait for.
    fn end(&self, is_unwinding: bool) -> bool {
        let mut ops = self.ops.take();
        ops.retain(|(queue, _)| queue.process.is_usable());
        // Transmits first: one of them may be what a receive in this same scope is waiting for.
        for receives in [false, true] {
            for (queue, token) in &ops {
                let is_cancelled = queue.with(|state| {
                    if state.leave_scope(*token) || state.is_receive(*token) != receives {
                        return None;
                    }
                    if receives || is_unwinding {
                        state.cancel(*token);
                    }
                    Some(state.is_cancelled(*token))
                });
                if let Some(is_cancelled) = is_cancelled {
                    release(queue, *token, is_cancelled.then_some(PATIENCE));
                    queue.with(|state| state.leave_scope(*token));
                }
            }
        }
        !ops.is_empty()
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
