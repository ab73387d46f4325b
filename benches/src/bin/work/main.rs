//! The benchmark's work, through the library: `work WORK PROVIDER MODE COUNT SIZE [leader]`.
//!
//! It prints the nanoseconds that each of `COUNT` operations took. `MODE` is `local`, or for a
//! `Shared` domain `shared`, `completion` or `safe`. A `WORK` that begins with `persistent-` uses
//! that form.
#![forbid(unsafe_code)]

mod channel;
mod many_peers;
mod one_process;
mod two_processes;

use libfabric::{Caps, Domain, Hints, Info, Local, Shared, Threading, ThreadingModel, Waiting};
use std::time::Duration;

type Result<T = Duration> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TAG: u64 = 7;

struct Task {
    work: String,
    info: Info,
    count: usize,
    size: usize,
    leads: bool,
    is_persistent: bool,
}

impl Task {
    fn domain<M: Threading>(&self) -> Result<Domain<M>> {
        let domain = Domain::open_as(&self.info)?;
        domain.set_waiting(Waiting::Spin);
        Ok(domain)
    }

    fn run<M: Threading>(&self) -> Result {
        match self.work.as_str() {
            "message" => one_process::messages::<M>(self),
            "await" => one_process::awaited_messages::<M>(self),
            "sends" if self.is_persistent => one_process::persistent_sends::<M>(self),
            "writes" if self.is_persistent => one_process::persistent_writes::<M>(self),
            "pages" => one_process::pages::<M>(self),
            "rails" => one_process::rail_pages::<M>(self),
            "sends" => one_process::sends::<M>(self),
            "writes" => one_process::writes::<M>(self),
            "outstanding" => one_process::outstanding::<M>(self),
            "channel" => channel::messages(self),
            "channel-send" | "bare-send" => channel::transfers(self),
            "peers" => many_peers::send::<M>(self),
            "peers-receive" => many_peers::receive::<M>(self),
            "copy-in" | "copy-out" | "memcpy" => one_process::copies(self),
            "latency" | "send" | "write" | "read" => two_processes::run::<M>(self),
            other => Err(format!("there is no work called {other}").into()),
        }
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [work, provider, mode, count, size, rest @ ..] = &arguments[..] else {
        return Err("usage: work WORK PROVIDER MODE COUNT SIZE [leader]".into());
    };
    let is_persistent = work.starts_with("persistent-");
    let work = work.trim_start_matches("persistent-");
    let uses_rma = matches!(
        work,
        "writes" | "pages" | "rails" | "latency" | "send" | "write" | "read"
    );
    let caps = if work.starts_with("channel") || work == "bare-send" {
        Caps::MSG | Caps::RMA
    } else if uses_rma {
        Caps::TAGGED | Caps::RMA
    } else {
        Caps::TAGGED
    };
    let model = match mode.as_str() {
        "safe" => ThreadingModel::Safe,
        "completion" => ThreadingModel::Completion,
        _ => ThreadingModel::Domain,
    };
    let info = Hints::rdm()
        .provider(provider)
        .caps(caps)
        .threading(model)
        .loopback()
        .first()?;
    let task = Task {
        work: work.into(),
        info,
        count: count.parse()?,
        size: size.parse()?,
        leads: !rest.is_empty(),
        is_persistent,
    };
    let elapsed = match (work, mode.as_str()) {
        ("threads", "local") => one_process::local_threads(&task),
        ("threads", _) => one_process::shared_threads(&task),
        (_, "local") => task.run::<Local>(),
        _ => task.run::<Shared>(),
    }?;
    println!("{}", elapsed.as_nanos() as f64 / task.count as f64);
    Ok(())
}
