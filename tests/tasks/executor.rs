//! The executors that tests run on, behind one interface.

use libfabric::{Caps, Domain, Info, Threading};
use smol::{Timer, future::FutureExt};
use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};
use support::*;
use tokio::runtime::{Builder, Runtime};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Executor {
    /// Neither tokio runtime has its I/O driver or its timers.
    Tokio,
    TokioThreads,
    /// With `Domain::drive`.
    Smol,
    /// Without, so futures wake themselves.
    Undriven,
}

pub const DRIVEN: [Executor; 3] = [Executor::Tokio, Executor::TokioThreads, Executor::Smol];
pub const ALL: [Executor; 4] = [
    Executor::Tokio,
    Executor::TokioThreads,
    Executor::Smol,
    Executor::Undriven,
];

pub type Task<T> = Pin<Box<dyn Future<Output = T> + Send>>;

pub enum Spawner {
    Tokio,
    Smol(Arc<smol::Executor<'static>>),
}

impl Spawner {
    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        match self {
            Self::Tokio => {
                let task = tokio::spawn(future);
                Box::pin(async { task.await.expect("the task does not panic") })
            }
            Self::Smol(executor) => Box::pin(executor.spawn(future)),
        }
    }
}

pub fn one_thread() -> Runtime {
    Builder::new_current_thread().build().unwrap()
}

pub fn two_threads() -> Runtime {
    Builder::new_multi_thread()
        .worker_threads(2)
        .build()
        .unwrap()
}

impl Executor {
    pub fn run<M: Threading>(
        self,
        domain: &Domain<M>,
        main: impl AsyncFnOnce(&Spawner) -> TestResult,
    ) -> TestResult {
        println!("on {self:?}");
        match self {
            Self::Tokio => one_thread().block_on(main(&Spawner::Tokio)),
            Self::TokioThreads => two_threads().block_on(main(&Spawner::Tokio)),
            Self::Smol | Self::Undriven => {
                let local = smol::LocalExecutor::new();
                let executor = Arc::new(smol::Executor::new());
                let _driving = (self == Self::Smol).then(|| local.spawn(domain.drive()));
                smol::block_on(local.run(executor.run(main(&Spawner::Smol(executor.clone())))))
            }
        }
    }
}

/// Runs `test` for each provider and each of `executors`, with a pair of its own.
pub fn on_pairs(
    executors: &[Executor],
    caps: Caps,
    test: impl AsyncFn(&Pair, &Spawner) -> TestResult,
) {
    each(caps, |info: &Info| {
        executors.iter().try_for_each(|executor| {
            let pair = Pair::open(info)?;
            executor.run(&pair.domain, async |spawner| {
                in_time(test(&pair, spawner)).await
            })
        })
    });
}

/// The deadline is looked at first, so that its own wake-up cannot stand in for one that was lost.
pub async fn in_time<T>(future: impl IntoFuture<Output = T>) -> T {
    let deadline = async {
        pause(LONG).await;
        panic!("a future was never woken")
    };
    deadline.or(future.into_future()).await
}

pub async fn pause(duration: Duration) {
    Timer::after(duration).await;
}

/// Counts the polls of any number of futures.
#[derive(Clone, Default)]
pub struct Polls(Arc<AtomicUsize>);

impl Polls {
    pub fn of<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let count = self.0.clone();
        async move {
            let mut future = pin!(future);
            poll_fn(|context| {
                count.fetch_add(1, SeqCst);
                future.as_mut().poll(context)
            })
            .await
        }
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Gives the count once it is at least `least`, and has stopped growing.
    pub async fn settled(&self, least: usize) -> usize {
        loop {
            let before = self.count();
            pause(SHORT).await;
            if before >= least && self.count() == before {
                return before;
            }
        }
    }
}
