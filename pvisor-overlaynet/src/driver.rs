//! The driver, and how it sets a boundary up.

use std::{fmt, io, net::IpAddr, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bundle::{BoxError, Claim, Dimension, Level};
use pvisor_core::driver::{Attached, Context, InnerNetwork, NetDriver};

use crate::{
    Control, Error, NetworkPolicy, Resolver, Result, SystemResolver, UpstreamProxy,
    control::{Shared, check_ceiling},
    dial::Dialer,
    entrance::{Ports, Transparent, dns, proxy},
    names,
    session::{Serving, Session},
};

/// How clients inside reach the driver. In a boundary with its own network, the policy is enforced either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interception {
    /// Transparent where the kernel can, else listeners. The Evidence says which.
    #[default]
    Auto,
    /// Every TCP connection is intercepted with nftables, or the Attempt does not start.
    Transparent,
    /// Listeners on the allowed ports and an HTTP proxy, without nftables.
    Listeners,
}

/// Gives a boundary the routes out that a [`NetworkPolicy`] allows. Hand it to [`Run::network`](pvisor_core::Run::network).
///
/// A connection takes two of the host's descriptors. One that would take the process's boundaries past three quarters
/// of `RLIMIT_NOFILE` is denied, so raise that limit before the Run starts if you need hundreds at once.
///
/// # Without a Run
///
/// To test or to measure the driver alone, on the transparent path that Runs use, attach it to a bare boundary:
///
/// ```
/// use pvisor_overlaynet::bundle::{Identity, Recorder};
/// use pvisor_overlaynet::pvisor_core::driver::{Context, NetDriver};
/// use pvisor_overlaynet::pvisor_core::executor::{Executor, Launch, Namespaces, Plan};
/// use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
///
/// # #[tokio::main] async fn main() -> Result<(), pvisor_overlaynet::bundle::BoxError> {
/// let (folder, server) = (tempfile::tempdir()?, std::net::TcpListener::bind("127.0.0.1:0")?);
/// let port = server.local_addr()?.port();
/// let driver = OverlayNet::new(NetworkPolicy::deny_all().forward(port)?);
///
/// let mut plan = Plan::new(Vec::new(), folder.path().join("scratch"))?;
/// plan.files.extend(driver.files());
/// let mut boundary = Namespaces::new().launch(plan).await?;
/// let context = Context::new(Recorder::create(folder.path().join("bundle"), Identity::new())?);
/// let attached = driver.attach(context, boundary.network()).await?;
/// let sealed = boundary.seal().await?;
///
/// let client = ["/bin/bash", "-c", &format!("echo hello >/dev/tcp/127.0.0.1/{port}")].map(Into::into);
/// let start = std::time::Instant::now();
/// let process = boundary.spawn(Launch::new(client.to_vec(), sealed.directory())).await?;
/// assert!(process.wait().await?.success());
/// println!("{:?}", start.elapsed());
///
/// boundary.shut_down().await?;
/// attached.service().stop().await?;
/// # Ok(()) }
/// ```
///
/// Attached to [`HostLoopback`](pvisor_core::driver::HostLoopback), it needs no boundary, but is then only an HTTP
/// proxy, at [`Control::proxy_address`]. That shares the policy and the relay with a Run, and not the way in.
pub struct OverlayNet {
    shared: Arc<Shared>,
    resolver: Arc<dyn Resolver>,
    upstream: Option<UpstreamProxy>,
    interception: Interception,
    proxy_variables: bool,
}

impl fmt::Debug for OverlayNet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OverlayNet").field("policy", &self.shared.policy()).finish_non_exhaustive()
    }
}

impl OverlayNet {
    /// A driver for one Attempt.
    pub fn new(policy: NetworkPolicy) -> Self {
        Self {
            shared: Arc::new(Shared::new(policy)),
            resolver: Arc::new(SystemResolver::new()),
            upstream: None,
            interception: Interception::Auto,
            proxy_variables: false,
        }
    }

    /// Looks allowed names up with `resolver` instead of the [`SystemResolver`].
    #[must_use]
    pub fn resolver(mut self, resolver: impl Resolver) -> Self {
        self.resolver = Arc::new(resolver);
        self
    }

    /// Sends allowed connections through the host's own proxy, if there is one.
    #[must_use]
    pub fn upstream_proxy(mut self, proxy: impl Into<Option<UpstreamProxy>>) -> Self {
        self.upstream = proxy.into();
        self
    }

    /// Chooses how clients reach the driver.
    #[must_use]
    pub fn interception(mut self, interception: Interception) -> Self {
        self.interception = interception;
        self
    }

    /// Offers the HTTP proxy, and sets `http_proxy` and its kin, even where interception is
    /// transparent. A client that uses it gets a 403 that names the rule, instead of a refused connection.
    #[must_use]
    pub fn proxy_variables(mut self) -> Self {
        self.proxy_variables = true;
        self
    }

    /// A handle that stays with the host when a Run takes the driver.
    pub fn control(&self) -> Control {
        Control(Arc::clone(&self.shared))
    }

    async fn serve(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached> {
        let mut attachment = self.shared.attachment.lock().await;
        if attachment.live().is_some() {
            return Err(Error::InUse);
        }
        // The host may have changed it since the Run was admitted.
        let policy = self.shared.policy();
        check_ceiling(&policy, context.get_network_ceiling())?;
        let (private, mut notes, mut routed) = (network.is_private(), Vec::new(), Vec::new());
        for own in [IpAddr::from(names::OWN.0), names::OWN.1.into()].into_iter().filter(|_| private) {
            match network.route_all(own).await {
                Ok(()) => routed.push(own),
                Err(cause) => notes.push(format!("no IPv{} inside: {cause}", if own.is_ipv4() { 4 } else { 6 })),
            }
        }
        let interceptor = match self.interception {
            Interception::Listeners => Err(io::Error::other("the host chose listeners")),
            _ if !private => Err(io::Error::other("the boundary shares the host's network")),
            _ => network.intercept().await,
        };
        let dialer = Dialer::new(Arc::clone(&self.resolver), self.upstream.clone());
        let serving = Serving(Session::new(Arc::clone(&self.shared), context, network, dialer, routed));
        let session = &serving.0;
        match interceptor {
            Ok(interceptor) => Transparent::start(session, interceptor),
            Err(cause) if self.interception == Interception::Transparent => {
                return Err(Error::NoInterception { cause });
            }
            Err(cause) => notes.push(format!("no transparent interception: {cause}")),
        }
        let transparent = session.transparent.get().is_some();
        if private {
            dns::start(session).await?;
        }
        Ports::open(session, &policy).await?.serve(session).await;
        let env = if self.proxy_variables || !transparent { proxy::start(session).await? } else { Vec::new() };
        attachment.begin(session, &policy)?;

        let mut claim = match (private, transparent) {
            (true, true) => Claim::new(Level::Enforced, "no route out but a DNS stub and transparent interception"),
            (true, false) => Claim::new(Level::Enforced, "no route out but a DNS stub, listeners and an HTTP proxy")
                .note("a connection that reaches neither a listener nor the proxy fails without an Effect"),
            (false, _) => Claim::new(Level::Mediated, "an HTTP proxy"),
        };
        if self.upstream.as_ref().is_some_and(|proxy| proxy.resolves_names) {
            notes.push("the upstream proxy resolves names, so the addresses behind them are not checked".to_owned());
        }
        if policy.get_limits().open_connections.is_some_and(|most| most > session.room) {
            notes.push(format!("the host's RLIMIT_NOFILE leaves room for only {} open connections", session.room));
        }
        claim.notes.extend(notes);
        let served = Attached::new(serving).claim(Dimension::Network, claim);
        Ok(env.into_iter().fold(served, |attached, (name, value)| attached.env(name, value)))
    }
}

#[async_trait]
impl NetDriver for OverlayNet {
    fn policy(&self) -> NetworkPolicy {
        self.control().policy()
    }

    fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        vec![("/etc/resolv.conf".into(), format!("nameserver {}\n", dns::ADDRESS.ip()).into_bytes())]
    }

    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        Ok(self.serve(context, network).await?)
    }
}
