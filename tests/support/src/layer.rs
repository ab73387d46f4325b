//! The knobs of the test layer, which `tests/layer/README.md` lists.

use crate::{TestResult, isolated_under};
use std::ffi::{CStr, CString, c_char, c_int, c_long, c_void};

/// The test layer, which is loaded in this process.
#[derive(Debug, Clone, Copy)]
pub struct Layer(());

/// Runs `test` in a fresh process under the test layer, and asserts that the layer saw no rule
/// broken.
#[track_caller]
pub fn with_layer(test: impl FnOnce(Layer) -> TestResult) {
    isolated_under(&["with-test-layer"], &[], || {
        let layer = Layer::loaded();
        test(layer)?;
        assert_eq!(layer.get("violations"), 0);
        Ok(())
    });
}

fn function(name: &CStr) -> *mut c_void {
    // SAFETY: the name is terminated.
    let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!function.is_null(), "the test layer is not loaded");
    function
}

impl Layer {
    /// Switches the layer on, for the fabrics that are opened from now on.
    pub fn loaded() -> Self {
        Self(()).set("enable", 1)
    }

    /// Changes a setting.
    #[track_caller]
    pub fn set(self, name: &str, value: i64) -> Self {
        type Set = extern "C" fn(*const c_char, c_long) -> c_int;
        // SAFETY: that is the function's type.
        let set = unsafe { std::mem::transmute::<*mut c_void, Set>(function(c"layer_set")) };
        assert_eq!(
            set(
                CString::new(name).expect("a name has no zero").as_ptr(),
                value
            ),
            0,
            "no setting is called {name}"
        );
        self
    }

    /// Reads a setting or a count.
    pub fn get(self, name: &str) -> i64 {
        type Get = extern "C" fn(*const c_char) -> c_long;
        // SAFETY: that is the function's type.
        let get = unsafe { std::mem::transmute::<*mut c_void, Get>(function(c"layer_get")) };
        get(CString::new(name).expect("a name has no zero").as_ptr())
    }
}
