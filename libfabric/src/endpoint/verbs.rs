//! The methods that the kinds of endpoint share, beside `send`, `recv`, `write` and `read`, which
//! each spells out.

/// Implements them on `$type<M>`, whose `port` is a `Port`. With `$peer`, each transmit takes a
/// `Peer` of that name.
///
/// A context has only some of the groups of methods, and lists them.
macro_rules! verbs {
    ($type:ident $(, $peer:ident)?) => {
        verbs!($type: transmits($($peer)?), receives(), peeks(), named(), common());
    };
    ($type:ident: $($group:ident($($peer:ident)?)),*) => {
        #[allow(unused_imports, reason = "which are used depends on the groups")]
        const _: () = {
            use std::time::Duration;
            use $crate::{
                ffi::request::Verb,
                memory::registration::{Site, sealed::Sealed},
                transfer::{AtomicBuilder, FetchBuilder, ReadBuilder, Target, WriteBuilder},
                transfer::atomic::{self, Compare, Element, Fetch, Update},
                address::{Address, Peer},
                completion::{CompletionQueue, Op},
                discovery::Info,
                domain::Domain,
                error::Result,
                ffi::option::{EndpointOption, OptionValue},
                inbox::{Inbox, InboxBuilder},
                memory::{RecvBuffer, Registrar, RemoteRegion, SendBuffer},
                peek::{PeekBuilder, Preview},
                sync::Threading,
            };

            impl<M: Threading> $type<M> {
                $(verbs!(@$group $($peer)?);)*
            }

            impl<M: Threading> Registrar<M> for $type<M> {}

            impl<M: Threading> Sealed<M> for $type<M> {
                fn site(&self) -> Site<'_> {
                    self.port.0.site()
                }
            }
        };
    };
    (@transmits $($peer:ident)?) => {



        /// Writes the buffer across several remote regions, filling each before the next.
        #[doc(alias = "fi_writemsg")]
        pub fn write_scattered<B: SendBuffer<M>>(
            &self,
            $($peer: Peer,)?
            buffer: B,
            remotes: &[RemoteRegion<B::Item>],
        ) -> WriteBuilder<'_, B, M> {
            WriteBuilder::new(&self.port, None$(.or(Some($peer)))?, buffer, Target::scattered(remotes))
        }

        /// Fills the buffer from several remote regions, one after another.
        #[doc(alias = "fi_readmsg")]
        pub fn read_gathered<B: RecvBuffer<M>>(
            &self,
            $($peer: Peer,)?
            buffer: B,
            remotes: &[RemoteRegion<B::Item>],
        ) -> ReadBuilder<'_, B, M> {
            ReadBuilder::new(&self.port, None$(.or(Some($peer)))?, buffer, Target::scattered(remotes))
        }

        /// Writes pages of `page_len` elements, as one operation. Each pair is the number of a page
        /// of the buffer and that of the remote page that it goes to. Immediate data arrives once,
        /// after every page.
        pub fn write_pages<B: SendBuffer<M>>(
            &self,
            $($peer: Peer,)?
            buffer: B,
            remote: &RemoteRegion<B::Item>,
            page_len: usize,
            pages: impl IntoIterator<Item = (usize, usize)>,
        ) -> WriteBuilder<'_, B, M> {
            WriteBuilder::new(&self.port, None$(.or(Some($peer)))?, buffer, Target::pages(remote, page_len, pages))
        }

        /// Reads pages of `page_len` elements, as one operation. Each pair is the number of a page
        /// of the buffer and that of the remote page that it comes from.
        pub fn read_pages<B: RecvBuffer<M>>(
            &self,
            $($peer: Peer,)?
            buffer: B,
            remote: &RemoteRegion<B::Item>,
            page_len: usize,
            pages: impl IntoIterator<Item = (usize, usize)>,
        ) -> ReadBuilder<'_, B, M> {
            ReadBuilder::new(&self.port, None$(.or(Some($peer)))?, buffer, Target::pages(remote, page_len, pages))
        }

        /// Combines each operand with a remote element; see [`atomic`](crate::atomic).
        #[doc(alias("fi_atomic", "fi_atomicmsg"))]
        pub fn atomic<B: SendBuffer<M, Item: Element>>(
            &self,
            $($peer: Peer,)?
            op: impl Update<B::Item>,
            operands: B,
            remote: &RemoteRegion<B::Item>,
        ) -> AtomicBuilder<'_, B, M> {
            let arithmetic = atomic::arithmetic::<B::Item, _>(op);
            AtomicBuilder::new(&self.port, None$(.or(Some($peer)))?, operands, Target::one(remote), arithmetic)
        }

        /// Like [`atomic`](Self::atomic), and replaces the operands by the elements' former values.
        #[doc(alias = "fi_fetch_atomic")]
        pub fn fetch_atomic<B: RecvBuffer<M, Item: Element>>(
            &self,
            $($peer: Peer,)?
            op: impl Fetch<B::Item>,
            operands: B,
            remote: &RemoteRegion<B::Item>,
        ) -> FetchBuilder<'_, B, M> {
            let arithmetic = atomic::arithmetic::<B::Item, _>(op);
            FetchBuilder::new(&self.port, None$(.or(Some($peer)))?, operands, Target::one(remote), arithmetic)
        }

        /// Stores each of `values` in the remote element for which `condition` holds with its one
        /// of `compared`, and replaces all of `values` by the elements' former ones.
        #[doc(alias = "fi_compare_atomic")]
        pub fn compare_atomic<'a, B: RecvBuffer<M, Item: Element>>(
            &'a self,
            $($peer: Peer,)?
            condition: impl Compare<B::Item>,
            compared: &'a [B::Item],
            values: B,
            remote: &RemoteRegion<B::Item>,
        ) -> FetchBuilder<'a, B, M> {
            let arithmetic = atomic::arithmetic::<B::Item, _>(condition);
            FetchBuilder::new(&self.port, None$(.or(Some($peer)))?, values, Target::one(remote), arithmetic)
                .comparing(compared)
        }

        /// The most elements that one such [`atomic`](Self::atomic) takes, or `Unsupported`.
        #[doc(alias("fi_atomicvalid", "fi_query_atomic"))]
        pub fn atomic_limit<T: Element>(&self, op: impl Update<T>) -> Result<usize> {
            atomic::limit(&self.port, Verb::Atomic, atomic::arithmetic::<T, _>(op))
        }

        /// The most elements that one such [`fetch_atomic`](Self::fetch_atomic) takes, or
        /// `Unsupported`.
        #[doc(alias = "fi_fetch_atomicvalid")]
        pub fn fetch_atomic_limit<T: Element>(&self, op: impl Fetch<T>) -> Result<usize> {
            atomic::limit(&self.port, Verb::FetchAtomic, atomic::arithmetic::<T, _>(op))
        }

        /// The most elements that one such [`compare_atomic`](Self::compare_atomic) takes, or
        /// `Unsupported`.
        #[doc(alias = "fi_compare_atomicvalid")]
        pub fn compare_atomic_limit<T: Element>(&self, condition: impl Compare<T>) -> Result<usize> {
            atomic::limit(&self.port, Verb::CompareAtomic, atomic::arithmetic::<T, _>(condition))
        }

        /// Waits until every transmit posted so far is over, whether or not its [`Op`] still
        /// exists. Call it before dropping the last handle, which fails what is pending.
        pub fn flush(&self, timeout: Duration) -> Result<()> {
            self.port.flush(timeout)
        }

        /// Like [`flush`](Self::flush), to be awaited.
        pub async fn flushed(&self) -> Result<()> {
            self.port.flushed().await
        }

        /// The queue in which sends, reads, writes and atomics complete; by default, that of the
        /// receives.
        pub fn transmit_queue(&self) -> CompletionQueue<M> {
            CompletionQueue(self.port.0.transmit.queue.clone())
        }
    };
    (@receives) => {

        /// Receives untagged messages of up to `longest` bytes as a stream; see [`Inbox`].
        pub fn inbox(&self, longest: usize) -> InboxBuilder<'_, M> {
            InboxBuilder::new(&self.port, longest)
        }

        /// The queue in which receives complete, and peers' immediate data arrives.
        pub fn receive_queue(&self) -> CompletionQueue<M> {
            CompletionQueue(self.port.0.receive.queue.clone())
        }
    };
    (@peeks) => {
        /// Looks for a message with this tag, without receiving it.
        pub fn peek(&self, tag: u64) -> PeekBuilder<'_, Preview, M> {
            PeekBuilder::new(&self.port, tag)
        }
    };
    (@named) => {
        /// Where this endpoint is.
        #[doc(alias = "fi_getname")]
        pub fn address(&self) -> Result<Address> {
            self.port.name()
        }

        /// The value of an option.
        #[doc(alias = "fi_getopt")]
        pub fn option<T: OptionValue>(&self, option: EndpointOption<T>) -> Result<T> {
            self.port.option(option)
        }
    };
    (@common) => {
        /// What the endpoint was opened with.
        pub fn info(&self) -> &Info {
            &self.port.0.info
        }

        /// The domain that the endpoint belongs to.
        pub fn domain(&self) -> &Domain<M> {
            &self.port.0.domain
        }

        /// The C object, valid until the endpoint closes. Do not close it, make calls in
        /// [`Domain::serialized`], and post nothing that has a completion.
        pub fn as_raw(&self) -> *mut libfabric_sys::fid_ep {
            self.port.0.fid.raw()
        }
    };
}
pub(crate) use verbs;
