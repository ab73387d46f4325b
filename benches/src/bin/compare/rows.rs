//! What is compared with what.

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Instructions,
    /// Those of the program itself, without libfabric's.
    OwnInstructions,
    /// Half a round trip.
    Latency,
    Bandwidth,
    /// Of both threads together.
    Rate,
}

impl Metric {
    pub fn heading(self) -> &'static str {
        match self {
            Self::Instructions => "Instructions per operation",
            Self::OwnInstructions => "Instructions outside libfabric",
            Self::Latency => "Latency, ns",
            Self::Bandwidth => "Bandwidth, GB/s",
            Self::Rate => "Two threads, million messages/s",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Limit {
    AtMost(f64),
    AtLeast(f64),
    None,
}

/// One program, with the arguments that `work` describes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Run {
    pub program: &'static str,
    pub work: &'static str,
    pub provider: &'static str,
    pub mode: &'static str,
    pub size: usize,
}

pub struct Row {
    pub work: String,
    pub beside: &'static str,
    pub ours: Run,
    pub theirs: Run,
    pub limit: Limit,
}

fn ours(work: &'static str, provider: &'static str, mode: &'static str) -> Run {
    Run {
        program: "work",
        work,
        provider,
        mode,
        size: 8,
    }
}

fn beside_c(work: impl ToString, ours: Run, mode: &'static str, limit: Limit) -> Row {
    let (beside, program, mode) = match mode.strip_suffix("-inject") {
        Some(mode) => ("C, injecting", "injecting", mode),
        None => ("C", "baseline", mode),
    };
    Row {
        work: work.to_string(),
        beside,
        ours,
        theirs: Run {
            program,
            mode,
            ..ours
        },
        limit,
    }
}

fn instructions() -> Vec<Row> {
    use Limit::AtMost;
    let [local, shared] = ["local", "shared"].map(|mode| ours("message", "shm", mode));
    let mut rows = vec![
        beside_c("message, `Local`", local, "local", AtMost(1.08)),
        beside_c("message, `Local`", local, "local-inject", Limit::None),
        Row {
            beside: "C, `FI_THREAD_SAFE`",
            ..beside_c("message, `Local`", local, "safe", AtMost(0.95))
        },
        Row {
            beside: "C, `FI_THREAD_SAFE`, injecting",
            ..beside_c("message, `Local`", local, "safe-inject", Limit::None)
        },
        Row {
            beside: "`ofi-libfabric-sys`",
            theirs: Run {
                program: "raw",
                ..local
            },
            ..beside_c("message, `Local`", local, "local", Limit::None)
        },
        beside_c("message, `Shared`", shared, "local", AtMost(1.16)),
        beside_c("message, `Shared`", shared, "local-inject", Limit::None),
    ];
    for work in ["sends", "writes"] {
        let name = format!("stream of 64 {work}");
        let run = ours(work, "shm", "local");
        rows.extend([
            beside_c(&name, run, "local", AtMost(1.10)),
            beside_c(&name, run, "local-inject", Limit::None),
        ]);
    }
    rows.push(beside_c(
        "message on tcp, `Local`",
        ours("message", "tcp", "local"),
        "local",
        Limit::None,
    ));
    for (work, theirs) in [
        ("`.await` on tokio, `Local`", local),
        ("`.await` on tokio, `Shared`", shared),
    ] {
        let ours = Run {
            work: "await",
            ..theirs
        };
        rows.push(Row {
            work: work.into(),
            beside: "our `wait()`",
            ours,
            theirs,
            limit: AtMost(1.15),
        });
    }
    rows
}

fn growth() -> Vec<Row> {
    let row = |work: &str, run: Run, size| {
        let ours = Run { size, ..run };
        let theirs = Run { size: 10, ..run };
        Row {
            work: work.into(),
            beside: "10",
            ours,
            theirs,
            limit: Limit::AtMost(1.2),
        }
    };
    vec![
        row(
            "100,000 receives outstanding",
            ours("outstanding", "shm", "local"),
            100_000,
        ),
        row("10,000 peers", ours("peers", "tcp", "local"), 10_000),
    ]
}

fn latency() -> Vec<Row> {
    let [shm, tcp] = ["shm", "tcp"].map(|provider| ours("latency", provider, "local"));
    let tools = |run: Run| Row {
        work: format!("`ofi pingpong` on {}", run.provider),
        beside: "`fi_pingpong`",
        ours: Run {
            program: "ofi",
            ..run
        },
        theirs: Run {
            program: "fi_pingpong",
            ..run
        },
        limit: Limit::AtMost(1.0),
    };
    vec![
        beside_c("8 bytes on shm", shm, "local", Limit::AtMost(1.05)),
        beside_c("8 bytes on shm", shm, "local-inject", Limit::AtMost(1.05)),
        beside_c("8 bytes on tcp", tcp, "local", Limit::AtMost(1.05)),
        tools(shm),
        tools(tcp),
    ]
}

fn bandwidth() -> Vec<Row> {
    let mut rows = Vec::new();
    for provider in ["shm", "tcp"] {
        let large = ["send", "write", "read"].map(|work| ("4 MiB", 4 << 20, work, 0.98));
        for (name, size, work, limit) in large
            .into_iter()
            .chain(["write", "read"].map(|work| ("64 KiB", 64 << 10, work, 0.97)))
        {
            let run = Run {
                size,
                ..ours(work, provider, "local")
            };
            rows.push(beside_c(
                format!("{name} {work} on {provider}"),
                run,
                "local",
                Limit::AtLeast(limit),
            ));
        }
    }
    for (name, work) in [
        ("`Memory::write`, 4 MiB", "copy-in"),
        ("`Memory::read`, 4 MiB", "copy-out"),
    ] {
        let ours = Run {
            size: 4 << 20,
            ..ours(work, "shm", "local")
        };
        let theirs = Run {
            work: "memcpy",
            ..ours
        };
        rows.push(Row {
            work: name.into(),
            beside: "`memcpy`",
            ours,
            theirs,
            limit: Limit::AtLeast(0.8),
        });
    }
    rows
}

fn threads() -> Vec<Row> {
    let modes = [
        ("`Local`, a domain each", "local", "local-inject"),
        (
            "`Shared`, `FI_THREAD_COMPLETION`",
            "completion",
            "completion-inject",
        ),
        ("`Shared`, `FI_THREAD_SAFE`", "safe", "safe-inject"),
        ("`Shared`, `FI_THREAD_DOMAIN`", "shared", "shared-inject"),
    ];
    let rows = modes.into_iter().flat_map(|(name, mode, injecting)| {
        let run = ours("threads", "shm", mode);
        [
            beside_c(name, run, mode, Limit::AtLeast(0.95)),
            beside_c(name, run, injecting, Limit::None),
        ]
    });
    rows.collect()
}

pub fn tables() -> [(Metric, Vec<Row>); 5] {
    [
        (Metric::Instructions, instructions()),
        (Metric::OwnInstructions, growth()),
        (Metric::Latency, latency()),
        (Metric::Bandwidth, bandwidth()),
        (Metric::Rate, threads()),
    ]
}

pub fn chart() -> [(&'static str, Run); 6] {
    let run = |program, mode| Run {
        program,
        ..ours("message", "shm", mode)
    };
    [
        ("C, FI_THREAD_SAFE (the default)", run("baseline", "safe")),
        ("ofi-libfabric-sys", run("raw", "local")),
        ("C, FI_THREAD_DOMAIN", run("baseline", "local")),
        ("this library, Shared", run("work", "shared")),
        ("this library, Local", run("work", "local")),
        ("C, FI_THREAD_DOMAIN, injecting", run("injecting", "local")),
    ]
}
