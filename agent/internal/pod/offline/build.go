package offline

import (
	"context"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/storage/ephemeral"

	"deckhand/agent/internal/cluster/objects"
)

// buildBundle reads everything that a pod needs. What cannot have changed is taken from the old bundle.
func (c *Cache) buildBundle(ctx context.Context, live livePod, old *bundle) (fresh *bundle, err error) {
	if old == nil {
		old = &bundle{}
	}
	pod := live.pod
	fresh = &bundle{Pod: pod, Tokens: old.Tokens, Volumes: map[string]*localVolume{}}
	for _, t := range live.tokens {
		fresh.Tokens = withToken(fresh.Tokens, t)
	}
	secrets, configMaps := objects.Referenced(pod)
	fresh.Secrets, err = byName(ctx, pod, secrets, c.objects.Secret)
	if err != nil {
		return nil, err
	}
	fresh.ConfigMaps, err = byName(ctx, pod, configMaps, c.objects.ConfigMap)
	if err != nil {
		return nil, err
	}
	fresh.Services, err = c.services.LinkedTo(ctx, pod, false)
	if err != nil {
		return nil, err
	}
	for _, name := range claimsOf(pod) {
		known, is := old.Volumes[name] // A claim that is in use stays bound to its volume.
		if !is {
			known, err = c.localVolumeOf(ctx, pod.Namespace, name)
			if err != nil {
				return nil, err
			}
		}
		fresh.Volumes[name] = known
	}
	return fresh, nil
}

func byName[T any](ctx context.Context, pod *v1.Pod, names []string, get func(context.Context, types.UID, string, string) (*T, error)) (map[string]*T, error) {
	found := map[string]*T{}
	for _, name := range names {
		object, err := get(ctx, pod.UID, pod.Namespace, name)
		if err != nil && !apierrors.IsNotFound(err) {
			return nil, err
		}
		found[name] = object
	}
	return found, nil
}

func claimsOf(pod *v1.Pod) (names []string) {
	for i := range pod.Spec.Volumes {
		switch volume := &pod.Spec.Volumes[i]; {
		case volume.PersistentVolumeClaim != nil:
			names = append(names, volume.PersistentVolumeClaim.ClaimName)
		case volume.Ephemeral != nil:
			names = append(names, ephemeral.VolumeClaimName(pod, volume))
		}
	}
	return names
}

// localVolumeOf returns a claim with its local or hostPath volume. It returns nil
// for other storage, which another node could be using: only the API server can
// say that it is still attached to this one.
func (c *Cache) localVolumeOf(ctx context.Context, namespace, name string) (*localVolume, error) {
	claim, err := c.volumes.Claim(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	volume, err := c.volumes.Volume(ctx, claim.Spec.VolumeName)
	if err != nil || volume.Spec.Local == nil && volume.Spec.HostPath == nil {
		return nil, err
	}
	// These two only decide whether a pod may begin to use the volume, and this one has.
	claim.DeletionTimestamp, volume.Spec.NodeAffinity = nil, nil
	return &localVolume{claim, volume}, nil
}
