//! Routes libfabric's log into the `log` crate.
#![allow(unsafe_code)]

use super::{c_text, version::api_version};
use crate::{
    error::{Result, check},
    os::process,
    sys,
};
use log::{Level, Metadata, Record};
use std::{
    ffi::{c_char, c_int},
    sync::OnceLock,
};

/// Sends libfabric's own log to the [`log`] crate instead of standard error, for the rest of the
/// process.
///
/// The target is `libfabric::provider::NAME`, where `NAME` is a provider or `core`. libfabric's
/// levels `warn`, `trace`, `info` and `debug` become `Warn`, `Info`, `Debug` and `Trace`, which
/// keeps their order of verbosity. The logger's filter replaces `FI_LOG_LEVEL` and `FI_LOG_SUBSYS`.
/// The logger is called from inside libfabric: if it uses this crate it gets an error, and if it
/// panics the record is lost.
///
/// Call it before other threads use libfabric. Calling it again does nothing.
///
/// ```
/// libfabric::route_log()?;
/// # Ok::<(), libfabric::Error>(())
/// ```
///
/// # Errors
/// Fails if another library in the process has taken libfabric's log.
#[doc(alias = "fi_import_log")]
#[track_caller]
pub fn route_log() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    process::enter(|| OUTCOME.get_or_init(import).clone())
}

fn import() -> Result<()> {
    let ops = sys::fi_ops_log {
        enabled: Some(enabled),
        log: Some(write),
        ..Default::default()
    };
    let logging = sys::fid_logging {
        ops: Box::into_raw(Box::new(ops)),
        ..Default::default()
    };
    // SAFETY: both structures are writable and never freed; libfabric keeps its default for the
    // absent `ready`.
    let code =
        unsafe { sys::fi_import_log(api_version().to_raw(), 0, Box::into_raw(Box::new(logging))) };
    check("fi_import_log", code).map_err(|error| match code {
        _ if code == -sys::FI_EALREADY => {
            error.with_note("another library has taken libfabric's log")
        }
        _ => error,
    })
}

fn level_of(level: sys::fi_log_level) -> Level {
    match level {
        sys::FI_LOG_WARN => Level::Warn,
        sys::FI_LOG_TRACE => Level::Info,
        sys::FI_LOG_INFO => Level::Debug,
        _ => Level::Trace,
    }
}

/// # Safety
/// `provider` is null or one that libfabric passed to a callback.
unsafe fn target_of(provider: *const sys::fi_provider) -> String {
    // SAFETY: a provider and its name outlive the call that logs for it.
    let name = unsafe {
        provider
            .as_ref()
            .and_then(|provider| c_text::copy(provider.name))
    };
    format!("libfabric::provider::{}", name.as_deref().unwrap_or("core"))
}

/// # Safety
/// libfabric calls it, as `fi_ops_log` says.
unsafe extern "C" fn enabled(
    provider: *const sys::fi_provider,
    level: sys::fi_log_level,
    _subsystem: sys::fi_log_subsys,
    flags: u64,
) -> c_int {
    let level = level_of(level);
    if level > log::max_level() || flags & sys::FI_LOG_PROV_FILTERED != 0 {
        return 0;
    }
    // SAFETY: libfabric passed `provider`.
    let target = unsafe { target_of(provider) };
    let mut wanted = false;
    process::callback(|| {
        wanted = log::logger().enabled(&Metadata::builder().level(level).target(&target).build())
    });
    wanted.into()
}

/// # Safety
/// libfabric calls it, as `fi_ops_log` says.
unsafe extern "C" fn write(
    provider: *const sys::fi_provider,
    level: sys::fi_log_level,
    _subsystem: sys::fi_log_subsys,
    function: *const c_char,
    line: c_int,
    message: *const c_char,
) {
    // SAFETY: libfabric passed `provider`, and both strings are terminated.
    let (target, function, message) = unsafe {
        (
            target_of(provider),
            c_text::copy(function),
            c_text::copy(message),
        )
    };
    let function = function.unwrap_or_default();
    let message = message.unwrap_or_default();
    process::callback(|| {
        let mut record = Record::builder();
        record
            .level(level_of(level))
            .target(&target)
            .line(line.try_into().ok());
        log::logger().log(
            &record
                .args(format_args!("{function}: {}", message.trim_end()))
                .build(),
        );
    });
}
