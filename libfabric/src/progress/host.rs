//! The runtime, if there is one, on which a driving task can be started unasked.

#[cfg(feature = "tokio")]
pub(super) type RuntimeId = tokio::runtime::Id;

#[cfg(not(feature = "tokio"))]
pub(super) type RuntimeId = std::convert::Infallible;

#[cfg(feature = "tokio")]
pub(super) struct Host(tokio::runtime::Handle);

#[cfg(feature = "tokio")]
impl Host {
    pub(super) fn current(is_shared: bool) -> Option<Self> {
        let handle = tokio::runtime::Handle::try_current().ok()?;
        (is_shared || handle.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread)
            .then_some(Self(handle))
    }

    pub(super) fn id(&self) -> RuntimeId {
        self.0.id()
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
    }
}

#[cfg(not(feature = "tokio"))]
pub(super) struct Host(RuntimeId);

#[cfg(not(feature = "tokio"))]
impl Host {
    pub(super) fn current(_is_shared: bool) -> Option<Self> {
        None
    }

    pub(super) fn id(&self) -> RuntimeId {
        self.0
    }

    pub(super) fn spawn(&self, _task: impl Future<Output = ()> + Send + 'static) {}
}
