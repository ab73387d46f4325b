//! libfabric's log, routed into the `log` crate.

use crate::assert_contains;
use crate::child::{isolated, isolated_under};
use libfabric::{Caps, Hints, route_log};
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::sync::Mutex;

/// The level, target and text of each record.
static RECORDS: Mutex<Vec<(Level, String, String)>> = Mutex::new(Vec::new());

/// Takes the targets that end with the text, and gives their records to the function.
struct Logger(&'static str, fn(&Record<'_>));

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().ends_with(self.0)
    }

    fn log(&self, record: &Record<'_>) {
        self.1(record);
    }

    fn flush(&self) {}
}

fn keep(record: &Record<'_>) {
    RECORDS.lock().unwrap().push((
        record.level(),
        record.target().into(),
        record.args().to_string(),
    ));
}

fn query_with(logger: &'static Logger, level: LevelFilter) -> Vec<(Level, String, String)> {
    log::set_logger(logger).unwrap();
    log::set_max_level(level);
    route_log().unwrap();
    route_log().unwrap();
    Hints::dgram()
        .provider("udp")
        .caps(Caps::RMA)
        .query()
        .unwrap_err();
    Hints::rdm().provider("shm").query().unwrap();
    RECORDS.lock().unwrap().clone()
}

#[test]
fn records_go_to_the_logger_and_not_to_standard_error() {
    let output = isolated_under(&[], &[("FI_LOG_LEVEL", "warn")], || {
        let records = query_with(&Logger("", keep), LevelFilter::Debug);
        let is_refusal = |text: &str| text.contains("Unsupported capabilities");
        let (level, target, _) = records
            .iter()
            .find(|(.., text)| is_refusal(text))
            .expect("udp's refusal");
        assert_eq!(*level, Level::Debug);
        assert_contains(target, "libfabric::provider::");
        assert!(
            records
                .iter()
                .any(|(_, target, _)| target == "libfabric::provider::core")
        );
        assert!(records.iter().all(|(.., text)| !text.ends_with('\n')));
    });
    output.inspect(|output| assert_eq!(String::from_utf8_lossy(&output.stderr), ""));
}

#[test]
fn the_loggers_filter_replaces_libfabrics() {
    isolated(&[("FI_LOG_LEVEL", "debug")], || {
        let records = query_with(&Logger("", keep), LevelFilter::Warn);
        assert!(
            records.iter().all(|(level, ..)| *level == Level::Warn),
            "{records:?}"
        );
    });
    isolated(&[], || {
        let records = query_with(&Logger("::udp", keep), LevelFilter::Trace);
        assert!(
            !records.is_empty()
                && records
                    .iter()
                    .all(|(_, target, _)| target.ends_with("::udp")),
            "{records:?}"
        );
    });
}

#[test]
fn the_log_is_left_alone_unless_asked_for() {
    let output = isolated_under(&[], &[("FI_LOG_LEVEL", "info")], || {
        log::set_logger(&Logger("", keep)).unwrap();
        log::set_max_level(LevelFilter::Trace);
        Hints::rdm().provider("shm").query().unwrap();
        assert_eq!(*RECORDS.lock().unwrap(), []);
    });
    output.inspect(|output| assert_contains(String::from_utf8_lossy(&output.stderr), "libfabric:"));
}

#[test]
fn a_logger_that_panics_does_no_harm() {
    fn panic(record: &Record<'_>) {
        keep(record);
        std::panic::resume_unwind(Box::new(()));
    }
    isolated(&[], || {
        assert!(query_with(&Logger("", panic), LevelFilter::Debug).len() > 1)
    });
}

/// libfabric logs while it holds the lock that a query takes.
#[test]
fn a_logger_that_calls_back_gets_an_error() {
    fn call_back(record: &Record<'_>) {
        let errors =
            [libfabric::providers().map(drop), route_log()].map(|result| format!("{result:?}"));
        RECORDS
            .lock()
            .unwrap()
            .push((record.level(), errors[0].clone(), errors[1].clone()));
    }
    isolated(&[], || {
        let records = query_with(&Logger("", call_back), LevelFilter::Debug);
        assert!(!records.is_empty());
        for (_, first, second) in records {
            assert_contains(first, "inside its own log callback");
            assert_contains(second, "inside its own log callback");
        }
    });
}
