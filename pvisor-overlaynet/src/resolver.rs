//! Turning allowed names into addresses.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{sync::OnceCell, time::Instant};

use crate::lock;

/// What a [`Resolver`] is asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    name: String,
}

impl Lookup {
    /// A lookup of `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into() }
    }

    /// The name. The driver gives it in lower-case ASCII, without a trailing dot.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Looks up the names that the policy allows. It never hears of any other.
///
/// Its answers are not trusted: each is checked against the policy, and only then dialled. They are kept for
/// a minute. [`conformance::resolver`](crate::conformance::resolver) checks an implementation.
///
/// ```
/// use std::{collections::HashMap, io, net::IpAddr};
///
/// use pvisor_overlaynet::{Lookup, NetworkPolicy, OverlayNet, Resolver, SystemResolver, async_trait};
///
/// /// The team's own services, and the host's resolver for the rest.
/// struct Directory(HashMap<String, IpAddr>);
///
/// #[async_trait]
/// impl Resolver for Directory {
///     async fn resolve(&self, lookup: &Lookup) -> io::Result<Vec<IpAddr>> {
///         match self.0.get(lookup.name()) {
///             Some(address) => Ok(vec![*address]),
///             None => SystemResolver::new().resolve(lookup).await,
///         }
///     }
/// }
///
/// let network = OverlayNet::new(NetworkPolicy::deny_all()).resolver(Directory(HashMap::new()));
/// ```
#[async_trait]
pub trait Resolver: Send + Sync + 'static {
    /// The name's addresses, best first. An error, or no address, fails the connections that wait for it.
    async fn resolve(&self, lookup: &Lookup) -> io::Result<Vec<IpAddr>>;
}

#[async_trait]
impl<R: Resolver + ?Sized> Resolver for Arc<R> {
    async fn resolve(&self, lookup: &Lookup) -> io::Result<Vec<IpAddr>> {
        R::resolve(self, lookup).await
    }
}

#[async_trait]
impl<R: Resolver + ?Sized> Resolver for Box<R> {
    async fn resolve(&self, lookup: &Lookup) -> io::Result<Vec<IpAddr>> {
        R::resolve(self, lookup).await
    }
}

/// The host's own `getaddrinfo`, without its search domains. It is the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SystemResolver;

impl SystemResolver {
    /// The resolver.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl Resolver for SystemResolver {
    async fn resolve(&self, lookup: &Lookup) -> io::Result<Vec<IpAddr>> {
        let name = lookup.name().to_owned();
        let look_up = move || {
            let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
            Ok((absolute(&name, &hosts), 0).to_socket_addrs()?.map(|address| address.ip()).collect())
        };
        tokio::task::spawn_blocking(look_up).await?
    }
}

/// A search domain would turn an allowed name into one that the policy never saw. The final dot
/// that rules them out also hides the `hosts` file, which is read before any search.
fn absolute(name: &str, hosts: &str) -> String {
    let mut listed =
        hosts.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace().skip(1));
    let is_local = name == "localhost" || listed.any(|listed| listed.eq_ignore_ascii_case(name));
    if is_local { name.to_owned() } else { format!("{name}.") }
}

/// A long Attempt must follow a service that moves.
const KEPT_FOR: Duration = Duration::from_secs(60);
const MOST_NAMES: usize = 4096;

/// A failure is shared by those who waited for it, and then forgotten.
type Answer = Arc<OnceCell<Result<Vec<IpAddr>, String>>>;

/// Asks a [`Resolver`] once for a name, however many connections want it.
pub(crate) struct Answers {
    resolver: Arc<dyn Resolver>,
    known: Mutex<HashMap<String, (Instant, Answer)>>,
}

impl Answers {
    pub(crate) fn new(resolver: Arc<dyn Resolver>) -> Self {
        Self { resolver, known: Mutex::default() }
    }

    pub(crate) async fn of(&self, name: &str) -> Result<Vec<IpAddr>, String> {
        let ask = || async {
            match self.resolver.resolve(&Lookup::new(name)).await {
                Ok(addresses) if addresses.is_empty() => Err(format!("{name} has no address")),
                Ok(addresses) => Ok(addresses),
                Err(cause) => Err(format!("resolving {name} failed: {cause}")),
            }
        };
        self.slot(name).get_or_init(ask).await.clone()
    }

    fn slot(&self, name: &str) -> Answer {
        let mut known = lock(&self.known);
        if let Some((asked, answer)) = known.get(name)
            && asked.elapsed() < KEPT_FOR
            && answer.get().is_none_or(Result::is_ok)
        {
            return Arc::clone(answer);
        }
        if known.len() >= MOST_NAMES {
            known.clear();
        }
        let answer = Answer::default();
        known.insert(name.to_owned(), (Instant::now(), Arc::clone(&answer)));
        answer
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_names_of_the_hosts_file_go_without_a_final_dot() {
        let hosts = "10.0.0.1 db.test DB # admin\n";
        assert_eq!(["db", "admin"].map(|name| super::absolute(name, hosts)), ["db", "admin."]);
    }
}
