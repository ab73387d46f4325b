//! The benchmark's work, through the library: `work WORK PROVIDER MODE COUNT SIZE [leader]`.
//!
//! It prints the nanoseconds that each of `COUNT` operations took. `MODE` is `local`, or for a
//! `Shared` domain `shared`, `completion` or `safe`.
#![forbid(unsafe_code)]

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
            "sends" => one_process::sends::<M>(self),
            "writes" => one_process::writes::<M>(self),
            "outstanding" => one_process::outstanding::<M>(self),
            "peers" => one_process::peers::<M>(self),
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
    let uses_rma = matches!(
        work.as_str(),
        "writes" | "latency" | "send" | "write" | "read"
    );
    let caps = if uses_rma {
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
        work: work.clone(),
        info,
        count: count.parse()?,
        size: size.parse()?,
        leads: !rest.is_empty(),
    };
    let elapsed = match (work.as_str(), mode.as_str()) {
        ("threads", "local") => one_process::local_threads(&task),
        ("threads", _) => one_process::shared_threads(&task),
        (_, "local") => task.run::<Local>(),
        _ => task.run::<Shared>(),
    }?;
    println!("{}", elapsed.as_nanos() as f64 / task.count as f64);
    Ok(())
}
