package offline

import (
	"context"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
)

// restore starts the stored pods, unless the first list has arrived meanwhile.
func (c *Cache) restore(logger klog.Logger, stored []types.UID) {
	var bundles []*bundle
	var pods []*v1.Pod
	for _, uid := range stored {
		b, err := c.store.load(uid)
		if err != nil {
			logger.Error(err, "A stored pod waits for the API server")
			continue
		}
		bundles = append(bundles, b)
		pods = append(pods, withoutRegistry(b.Pod))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.listed {
		logger.Info("The API server has not given the node its pods; running those that it had", "pods", len(pods), "waited", c.wait)
		c.restored = bundles
		c.Pods.RestoreAPI(pods)
	}
}

// Restored returns how many pods are running from the store. It is zero once the API server has answered.
func (c *Cache) Restored() int { return len(c.restoredBundles()) }

func (c *Cache) restoredBundles() []*bundle {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.restored
}

func (c *Cache) restoredBundleOf(pod *v1.Pod) *bundle {
	for _, b := range c.restoredBundles() {
		if b.Pod.UID == pod.UID {
			return b
		}
	}
	return nil
}

// find looks for an object in the restored bundles of a namespace.
func find[T any](c *Cache, namespace, name string, among func(*bundle) map[string]*T) (object *T, known bool) {
	for _, b := range c.restoredBundles() {
		if object, known := among(b)[name]; known && b.Pod.Namespace == namespace {
			return object, true
		}
	}
	return nil, false
}

func orNotFound[T any](object *T, kind, name string) (*T, error) {
	if object == nil {
		return nil, apierrors.NewNotFound(v1.Resource(kind), name)
	}
	return object, nil
}

// Secret returns the restored Secret, or else the live one.
func (c *Cache) Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error) {
	if secret, known := find(c, namespace, name, func(b *bundle) map[string]*v1.Secret { return b.Secrets }); known {
		return orNotFound(secret, "secret", name)
	}
	return c.objects.Secret(ctx, pod, namespace, name)
}

// ConfigMap returns the restored ConfigMap, or else the live one.
func (c *Cache) ConfigMap(ctx context.Context, pod types.UID, namespace, name string) (*v1.ConfigMap, error) {
	if configMap, known := find(c, namespace, name, func(b *bundle) map[string]*v1.ConfigMap { return b.ConfigMaps }); known {
		return orNotFound(configMap, "configmap", name)
	}
	return c.objects.ConfigMap(ctx, pod, namespace, name)
}

// Token returns the restored token, even if it has expired: the pod needs its
// file in order to start. Otherwise it returns the live one, and stores it.
func (c *Cache) Token(ctx context.Context, pod *v1.Pod, audience string, seconds int64) (authenticationv1.TokenRequestStatus, time.Time, error) {
	if b := c.restoredBundleOf(pod); b != nil {
		if i := findToken(b.Tokens, audience, seconds); i >= 0 {
			return b.Tokens[i].Status, time.Now().Add(time.Hour), nil
		}
	}
	status, renewAt, err := c.objects.Token(ctx, pod, audience, seconds)
	c.mu.Lock()
	defer c.mu.Unlock()
	if h := c.live[pod.UID]; err == nil && h.pod != nil {
		c.live[pod.UID] = livePod{h.pod, withToken(h.tokens, token{audience, seconds, status})}
		c.markDirtyLocked(pod.UID)
	}
	return status, renewAt, err
}

// LinkedTo returns the Services that a restored pod had, or else the live ones.
func (c *Cache) LinkedTo(ctx context.Context, pod *v1.Pod, static bool) ([]*v1.Service, error) {
	if b := c.restoredBundleOf(pod); b != nil {
		return b.Services, nil
	}
	return c.services.LinkedTo(ctx, pod, static)
}

// Claim returns the restored claim on a local volume, or else the live one.
func (c *Cache) Claim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
	if local, _ := find(c, namespace, name, func(b *bundle) map[string]*localVolume { return b.Volumes }); local != nil {
		return local.Claim, nil
	}
	return c.volumes.Claim(ctx, namespace, name)
}

// Volume returns the restored local volume, or else the live one.
func (c *Cache) Volume(ctx context.Context, name string) (*v1.PersistentVolume, error) {
	for _, b := range c.restoredBundles() {
		for _, local := range b.Volumes {
			if local != nil && local.Volume.Name == name {
				return local.Volume, nil
			}
		}
	}
	return c.volumes.Volume(ctx, name)
}
