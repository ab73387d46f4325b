//! A job under PMIx. The library's calls block without a bound, so each runs on a thread that we
//! can stop waiting for.

mod client;

use super::{
    Exchange, Place,
    membership::{self, Fenced},
    wait::{Task, Wait},
};
use crate::{Error, ErrorKind, Result};
use client::Client;
use std::time::Duration;

pub(super) struct Pmix {
    client: Client,
    place: Place,
    /// How many fences this rank has entered. It makes keys unique, for the library caches values.
    fences: u64,
}

impl Pmix {
    /// Also returns this process's place and local rank.
    pub(super) fn connect(wait: &mut Wait<'_>) -> Result<(Self, Place, usize)> {
        let (client, place, local_rank) = call("PMIx_Init", wait, || {
            let client = Client::init()?;
            Ok((
                client,
                Place::new(client.rank(), client.size()?)?,
                client.local_rank()?,
            ))
        })?;
        Ok((
            Self {
                client,
                place,
                fences: 0,
            },
            place,
            local_rank,
        ))
    }

    fn fence(&mut self, entry: Option<(String, Vec<u8>)>, wait: &mut Wait<'_>) -> Result<()> {
        let client = self.client;
        let task = Task::start(move || {
            if let Some((key, bytes)) = &entry {
                client.put(key, bytes)?;
            }
            client.fence(entry.is_some())
        })?;
        self.fences += 1;
        membership::await_fence(&mut Fence { client, task }, self.fences, self.place, wait)
    }
}

impl Exchange for Pmix {
    fn barrier(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        self.fence(None, wait)
    }

    fn all_gather(&mut self, bytes: &[u8], wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        let client = self.client;
        let size = self.place.size;
        let key = format!("ofi-{}", self.fences);
        self.fence(Some((key.clone(), bytes.to_vec())), wait)?;
        call("PMIx_Get", wait, move || {
            let get = |rank| {
                client
                    .get(rank, &key)
                    .map_err(|error| error.context(format!("rank {rank} gave nothing")))
            };
            (0..size).map(get).collect()
        })
    }

    fn finish(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        let client = self.client;
        call("PMIx_Finalize", wait, move || client.finalize())
    }
}

struct Fence {
    client: Client,
    task: Task<Result<()>>,
}

impl Fenced for Fence {
    fn fence_is_over(&mut self, wait: &mut Wait<'_>, until: Duration) -> Result<bool> {
        Ok(self.task.result(wait, until)?.transpose()?.is_some())
    }

    fn publish(&mut self, name: &str, wait: &mut Wait<'_>, until: Duration) -> Result<bool> {
        let client = self.client;
        let name = name.to_owned();
        Ok(Task::start(move || client.publish(&name))?.result(wait, until)? == Some(true))
    }

    fn is_published(
        &mut self,
        name: &str,
        wait: &mut Wait<'_>,
        until: Duration,
    ) -> Result<Option<bool>> {
        let client = self.client;
        let name = name.to_owned();
        Task::start(move || client.is_published(&name))?.result(wait, until)
    }
}

fn call<T: Send + 'static>(
    name: &str,
    wait: &mut Wait<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    Task::start(work)?
        .result(wait, wait.end_of_grace())?
        .unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::TimedOut,
                format!("{name} did not return within {:?}", wait.deadline()),
            ))
        })
}
