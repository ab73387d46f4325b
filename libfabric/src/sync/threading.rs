//! The two threading modes, and the reference count that follows them.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData, ops::Deref, rc, sync};

/// How a domain and its objects may be used: [`Shared`] or [`Local`].
pub trait Threading: sealed::Mode + fmt::Debug + Sized + 'static {}

/// Handles are `Send + Sync`, and take the locks that the provider's threading model needs.
#[derive(Debug)]
pub struct Shared(());

/// Handles stay on one thread; operations take no lock, and the provider is asked to drop its own.
#[derive(Debug)]
pub struct Local(PhantomData<*const ()>);

impl Threading for Shared {}
impl Threading for Local {}

pub(crate) mod sealed {
    use std::ops::Deref;

    pub trait Mode {
        const SHARED: bool;
        type Strong<T: 'static>: Clone + Deref<Target = T> + Unpin;
        type Weak<T: 'static>: Clone;
        fn new<T>(value: T) -> Self::Strong<T>;
        fn downgrade<T>(strong: &Self::Strong<T>) -> Self::Weak<T>;
        fn upgrade<T>(weak: &Self::Weak<T>) -> Option<Self::Strong<T>>;
    }
}

macro_rules! mode {
    ($mode:ty, $shared:expr, $module:ident :: $strong:ident) => {
        impl sealed::Mode for $mode {
            const SHARED: bool = $shared;
            type Strong<T: 'static> = $module::$strong<T>;
            type Weak<T: 'static> = $module::Weak<T>;

            fn new<T: 'static>(value: T) -> Self::Strong<T> {
                $module::$strong::new(value)
            }

            fn downgrade<T: 'static>(strong: &Self::Strong<T>) -> Self::Weak<T> {
                $module::$strong::downgrade(strong)
            }

            fn upgrade<T: 'static>(weak: &Self::Weak<T>) -> Option<Self::Strong<T>> {
                weak.upgrade()
            }
        }
    };
}
mode!(Shared, true, sync::Arc);
mode!(Local, false, rc::Rc);

/// An `Arc` or an `Rc`, by mode.
pub(crate) struct Handle<T: 'static, M: Threading>(M::Strong<T>);

pub(crate) struct WeakHandle<T: 'static, M: Threading>(M::Weak<T>);

/// What may stand behind a handle that crosses threads.
///
/// # Safety
/// In `Shared` mode any thread may use and drop the value. So it keeps its mutable state, and its
/// calls into the provider, under locks, and holds no users' value but buffers, whose traits let
/// any thread drop them.
#[allow(dead_code, reason = "Rust 1.85 overlooks the impls below")]
pub(crate) unsafe trait Shareable {}

// SAFETY: in `Shared` mode the count is atomic, and `Shareable` covers the value.
unsafe impl<T: Shareable> Send for Handle<T, Shared> {}
// SAFETY: as for `Send`.
unsafe impl<T: Shareable> Sync for Handle<T, Shared> {}
// SAFETY: as for `Handle`.
unsafe impl<T: Shareable> Send for WeakHandle<T, Shared> {}
// SAFETY: as for `Handle`.
unsafe impl<T: Shareable> Sync for WeakHandle<T, Shared> {}

// Users' code never runs while the state behind a handle is half changed.
impl<T, M: Threading> std::panic::UnwindSafe for Handle<T, M> {}
impl<T, M: Threading> std::panic::RefUnwindSafe for Handle<T, M> {}

impl<T, M: Threading> Handle<T, M> {
    pub(crate) fn new(value: T) -> Self {
        Self(M::new(value))
    }

    pub(crate) fn downgrade(&self) -> WeakHandle<T, M> {
        WeakHandle(M::downgrade(&self.0))
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq::<T>(&**self, &**other)
    }
}

impl<T, M: Threading> WeakHandle<T, M> {
    pub(crate) fn upgrade(&self) -> Option<Handle<T, M>> {
        M::upgrade(&self.0).map(Handle)
    }
}

impl<T, M: Threading> Clone for Handle<T, M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T, M: Threading> Clone for WeakHandle<T, M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T, M: Threading> Deref for Handle<T, M> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Implements `Clone` for a public wrapper of one handle, with no bound on its parameters.
macro_rules! clone_handle {
    ($name:ident) => {
        impl<M: $crate::sync::Threading> Clone for $name<M> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }
    };
}
pub(crate) use clone_handle;
