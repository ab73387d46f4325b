//! The receives that frames arrive in.

use libfabric::{Endpoint, Persistent, Received, Result};

/// Every provider sends this much in one piece, so a sender's frames complete in order.
pub(super) const FRAME_LEN: usize = 4096;
const RECEIVES: usize = 64;

type Receive = Persistent<Received<Vec<u8>>>;

/// Receives are filled in the order in which they were posted, so only the oldest is looked at.
pub(super) struct Ring {
    receives: Vec<Receive>,
    oldest: usize,
    endpoint: Endpoint,
    /// Those whose sender stopped halfway, and that others have overtaken.
    stragglers: Vec<Receive>,
}

fn post(endpoint: &Endpoint) -> Result<Receive> {
    let mut receive = endpoint.recv(vec![0; FRAME_LEN]).persistent()?;
    receive.start().map(|()| receive)
}

/// One that has failed reads as an empty frame. Its link, if it had one, then misses a number.
#[inline]
fn is_over(receive: &mut Receive) -> bool {
    !matches!(receive.try_wait(), Ok(None))
}

impl Ring {
    pub(super) fn new(endpoint: &Endpoint) -> Result<Self> {
        let receives = (0..RECEIVES)
            .map(|_| post(endpoint))
            .collect::<Result<_>>()?;
        Ok(Self {
            receives,
            oldest: 0,
            endpoint: endpoint.clone(),
            stragglers: Vec::new(),
        })
    }

    /// Polls once, and gives `take` the next frame if there is one.
    #[inline]
    pub(super) fn next<R>(&mut self, take: impl FnOnce(&[u8]) -> R) -> Result<Option<R>> {
        let receive = &mut self.receives[self.oldest];
        let polled = receive.try_wait();
        // After that poll, since a straggler came before its sender's later frames.
        if !self.stragglers.is_empty() {
            if let Some(place) = self.stragglers.iter_mut().position(is_over) {
                let mut straggler = self.stragglers.remove(place);
                return Ok(Some(take(
                    straggler
                        .try_wait()
                        .ok()
                        .flatten()
                        .map_or(&[], |frame| frame.message()),
                )));
            }
        }
        let taken = match polled {
            Ok(None) => return Ok(None),
            Ok(Some(frame)) => take(frame.message()),
            // The provider may still have its buffer.
            Err(_) => return self.replace_oldest().map(|_| Some(take(&[]))),
        };
        receive.start()?;
        self.oldest = (self.oldest + 1) % RECEIVES;
        Ok(Some(taken))
    }

    /// Sets the oldest receive aside if it holds up a later one.
    pub(super) fn unblock(&mut self) -> Result<()> {
        if self.receives.iter_mut().any(is_over) && !is_over(&mut self.receives[self.oldest]) {
            let straggler = self.replace_oldest()?;
            self.stragglers.push(straggler);
        }
        Ok(())
    }

    #[cold]
    fn replace_oldest(&mut self) -> Result<Receive> {
        let oldest = std::mem::replace(&mut self.receives[self.oldest], post(&self.endpoint)?);
        self.oldest = (self.oldest + 1) % RECEIVES;
        Ok(oldest)
    }
}
