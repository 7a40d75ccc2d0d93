package agent

import (
	"context"
	"os"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/cluster/objects"
	"deckhand/agent/internal/pod/offline"
	"deckhand/agent/internal/pod/source"
)

// podObjects is where pods get their Secrets, ConfigMaps, tokens and Services:
// from the watch caches, or with --offline-boot through the offline cache, which
// answers from the disk while the API server is away.
type podObjects struct {
	*objects.Store
	services *source.Services
	offline  *offline.Cache // nil without --offline-boot

	// These are the watch caches above, or else the offline cache.
	objectReader  offline.Objects
	serviceReader offline.Services
}

func (b *base) offlineDir() string { return b.statePath("offline") }

func (b *base) newPodObjects() (*podObjects, error) {
	client := b.cluster.client
	store := objects.New(client, func() *v1.Node { return b.late.node.Get().Cached() })
	store.OnChange(b.resyncPod)
	services := source.NewServices(client)
	if !b.cfg.OfflineBoot {
		return &podObjects{Store: store, services: services, objectReader: store, serviceReader: services}, nil
	}
	key, err := offline.LoadKey(b.cfg.OfflineBootKeyFile)
	if err != nil {
		return nil, err
	}
	cache := offline.New(offline.Options{
		Store: offline.Store{Dir: b.offlineDir(), BootID: b.bootID, Key: key}, Wait: b.cfg.OfflineBootWait,
		Objects: store, Services: services,
		Volumes: offline.Volumes{
			Volume: client.PersistentVolumes().Get,
			Claim: func(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
				return client.PersistentVolumeClaims(namespace).Get(ctx, name)
			},
		},
		Reconnected: func(uid types.UID) { b.late.volumes.Get().ObjectsChanged(uid) },
	})
	store.OnChange(cache.ObjectsChanged)
	services.Changed = cache.ServicesChanged
	return &podObjects{Store: store, services: services, offline: cache, objectReader: cache, serviceReader: cache}, nil
}

func (o *podObjects) Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error) {
	return o.objectReader.Secret(ctx, pod, namespace, name)
}

func (o *podObjects) ConfigMap(ctx context.Context, pod types.UID, namespace, name string) (*v1.ConfigMap, error) {
	return o.objectReader.ConfigMap(ctx, pod, namespace, name)
}

func (o *podObjects) Token(ctx context.Context, pod *v1.Pod, audience string, seconds int64) (authenticationv1.TokenRequestStatus, time.Time, error) {
	return o.objectReader.Token(ctx, pod, audience, seconds)
}

func (o *podObjects) LinkedTo(ctx context.Context, pod *v1.Pod, static bool) ([]*v1.Service, error) {
	return o.serviceReader.LinkedTo(ctx, pod, static)
}

// runOfflineCache runs the offline cache. Without --offline-boot it removes what
// an earlier agent stored, which would only grow stale.
func (a *agent) runOfflineCache(ctx context.Context) {
	if a.objects.offline != nil {
		a.objects.offline.Run(ctx)
	} else if err := os.RemoveAll(a.offlineDir()); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove the store of --offline-boot, which is off")
	}
}
