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
    pub target: Limit,
    /// The ratio above which the run fails: a little over what was last measured.
    pub ceiling: Option<f64>,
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

fn beside_c(name: impl ToString, ours: Run, target: Limit) -> Row {
    let work = match ours.work.trim_start_matches("persistent-") {
        "rails" => "pages",
        work => work,
    };
    let mode = if ours.work == "threads" || ours.work == "persistent-threads" {
        ours.mode
    } else {
        "local"
    };
    Row {
        work: name.to_string(),
        beside: "best C",
        ours,
        theirs: Run {
            program: "best",
            work,
            mode,
            ..ours
        },
        target,
        ceiling: None,
    }
}

fn instructions() -> Vec<Row> {
    let mut rows = Vec::from(
        [
            (
                "message, `Persistent`",
                "persistent-message",
                "shm",
                "local",
                1.06,
                1.10,
            ),
            ("message", "message", "shm", "local", 1.06, 1.15),
            (
                "message, `Persistent`, `Shared`",
                "persistent-message",
                "shm",
                "shared",
                1.10,
                1.14,
            ),
            ("message, `Shared`", "message", "shm", "shared", 1.10, 1.20),
            (
                "stream of 64 sends, `Persistent`",
                "persistent-sends",
                "shm",
                "local",
                1.10,
                1.13,
            ),
            (
                "stream of 64 sends, `OpSet`",
                "sends",
                "shm",
                "local",
                1.10,
                1.35,
            ),
            (
                "stream of 64 writes, `Persistent`",
                "persistent-writes",
                "shm",
                "local",
                1.06,
                1.06,
            ),
            (
                "stream of 64 writes, `OpSet`",
                "writes",
                "shm",
                "local",
                1.06,
                1.19,
            ),
            (
                "message on tcp, `Persistent`",
                "persistent-message",
                "tcp",
                "local",
                1.08,
                1.10,
            ),
            ("message on tcp", "message", "tcp", "local", 1.08, 1.14),
            (
                "page of 4 KiB, `write_pages`",
                "pages",
                "shm",
                "local",
                1.05,
                1.05,
            ),
            (
                "page of 4 KiB, two `Rails`",
                "rails",
                "shm",
                "local",
                1.05,
                1.06,
            ),
        ]
        .map(|(name, work, provider, mode, target, ceiling)| Row {
            ceiling: Some(ceiling),
            ..beside_c(name, ours(work, provider, mode), Limit::AtMost(target))
        }),
    );
    let [local, shared] = ["local", "shared"].map(|mode| ours("message", "shm", mode));
    let with = |work: &str, ours, beside, theirs, ceiling| Row {
        work: work.into(),
        beside,
        ours,
        theirs,
        target: Limit::None,
        ceiling,
    };
    let ordinary = Run {
        program: "ordinary",
        mode: "safe",
        ..local
    };
    let awaited = |run| Run {
        work: "await",
        ..run
    };
    let channel = with(
        "message on a `Channel`",
        Run {
            work: "channel",
            ..shared
        },
        "our `Endpoint`, `Shared`",
        shared,
        Some(1.25),
    );
    rows.extend([
        Row {
            target: Limit::AtMost(1.15),
            ..channel
        },
        with("message", local, "ordinary C", ordinary, Some(0.71)),
        with(
            "message, `ofi-libfabric-sys`",
            Run {
                program: "raw",
                ..local
            },
            "best C",
            Run {
                program: "best",
                ..local
            },
            None,
        ),
        with(
            "`.await` on tokio",
            awaited(local),
            "our `wait()`",
            local,
            Some(1.12),
        ),
        with(
            "`.await` on tokio, `Shared`",
            awaited(shared),
            "our `wait()`",
            shared,
            Some(1.12),
        ),
    ]);
    rows
}

fn growth() -> Vec<Row> {
    let row = |work: &str, run: Run, size| Row {
        work: work.into(),
        beside: "10",
        ours: Run { size, ..run },
        theirs: Run { size: 10, ..run },
        target: Limit::AtMost(1.05),
        ceiling: Some(1.05),
    };
    vec![
        row(
            "100,000 receives outstanding",
            ours("outstanding", "shm", "local"),
            100_000,
        ),
        row(
            "sends to 1,000 peers on tcp, in turn",
            ours("peers", "tcp", "local"),
            1_000,
        ),
    ]
}

fn latency() -> Vec<Row> {
    let row =
        |name, work, provider| beside_c(name, ours(work, provider, "local"), Limit::AtMost(1.02));
    let tools = |provider| {
        let run = ours("latency", provider, "local");
        Row {
            work: format!("`ofi pingpong` on {provider}"),
            beside: "`fi_pingpong`",
            ours: Run {
                program: "ofi",
                ..run
            },
            theirs: Run {
                program: "fi_pingpong",
                ..run
            },
            target: Limit::None,
            ceiling: None,
        }
    };
    vec![
        row("8 bytes on shm, `Persistent`", "persistent-latency", "shm"),
        row("8 bytes on shm", "latency", "shm"),
        row("8 bytes on tcp", "latency", "tcp"),
        tools("shm"),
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
                Limit::AtLeast(limit),
            ));
        }
    }
    for provider in ["shm", "tcp"] {
        let run = |work| Run {
            size: 4 << 20,
            ..ours(work, provider, "shared")
        };
        rows.push(Row {
            work: format!("4 MiB on a `Channel`, on {provider}"),
            beside: "our `Endpoint`",
            ours: run("channel-send"),
            theirs: run("bare-send"),
            target: Limit::AtLeast(0.97),
            ceiling: None,
        });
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
            target: Limit::AtLeast(0.8),
            ceiling: None,
        });
    }
    rows
}

fn threads() -> Vec<Row> {
    let modes = [
        ("`Local`, a domain each", "local", 0.95),
        ("`Shared`, `FI_THREAD_COMPLETION`", "completion", 0.90),
        ("`Shared`, `FI_THREAD_SAFE`", "safe", 0.90),
    ];
    let rows = modes.into_iter().flat_map(|(name, mode, target)| {
        [("persistent-threads", ", `Persistent`"), ("threads", "")].map(|(work, form)| {
            beside_c(
                format!("{name}{form}"),
                ours(work, "shm", mode),
                Limit::AtLeast(target),
            )
        })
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

pub fn chart() -> [(&'static str, Run); 5] {
    let run = |program, mode| Run {
        program,
        ..ours("message", "shm", mode)
    };
    [
        ("ordinary C", run("ordinary", "safe")),
        ("this library, Shared", run("work", "shared")),
        ("this library, Local", run("work", "local")),
        (
            "this library, Local, Persistent",
            ours("persistent-message", "shm", "local"),
        ),
        ("best C", run("best", "local")),
    ]
}
