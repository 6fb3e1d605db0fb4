//! A driver or an executor behind a `Box` or an `Arc` is one too, so a host can choose it at run time.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bundle::{AttemptId, BoxError};

use super::{
    Abilities, Attached, Context, EnclosingRepository, FsDriver, InnerNetwork, ModelDriver, NetDriver, Service,
    ServiceDriver, StageRequest, Staging,
};
use crate::{
    executor::{Boundary, Executor, Plan},
    policy::NetworkPolicy,
};

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<D: FsDriver + ?Sized> FsDriver for $pointer<D> {
            fn roots(&self) -> Result<Vec<PathBuf>, BoxError> {
                D::roots(self)
            }

            fn enclosing_repository(&self, roots: &[PathBuf], hidden: &[PathBuf]) -> Option<EnclosingRepository> {
                D::enclosing_repository(self, roots, hidden)
            }

            fn parent(&self) -> Option<AttemptId> {
                D::parent(self)
            }

            async fn prepare(&self, context: Context, request: StageRequest) -> Result<Box<dyn Staging>, BoxError> {
                D::prepare(self, context, request).await
            }
        }

        #[async_trait]
        impl<D: NetDriver + ?Sized> NetDriver for $pointer<D> {
            fn policy(&self) -> NetworkPolicy {
                D::policy(self)
            }

            fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
                D::files(self)
            }

            async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
                D::attach(self, context, network).await
            }
        }

        #[async_trait]
        impl<D: ModelDriver + ?Sized> ModelDriver for $pointer<D> {
            async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
                D::attach(self, context, network).await
            }
        }

        #[async_trait]
        impl<D: ServiceDriver + ?Sized> ServiceDriver for $pointer<D> {
            fn name(&self) -> String {
                D::name(self)
            }

            async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
                D::attach(self, context, network).await
            }
        }

        #[async_trait]
        impl<S: Service + ?Sized> Service for $pointer<S> {
            async fn flush(&self) {
                S::flush(self).await;
            }

            async fn stop(&self) -> Result<(), BoxError> {
                S::stop(self).await
            }
        }

        #[async_trait]
        impl<E: Executor + ?Sized> Executor for $pointer<E> {
            fn abilities(&self) -> Abilities {
                E::abilities(self)
            }

            async fn launch(&self, plan: Plan) -> crate::Result<Box<dyn Boundary>> {
                E::launch(self, plan).await
            }
        }
    )*};
}
forward!(Arc, Box);
