package projected

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"deckhand/internal/downward"
	"deckhand/internal/readonce"
	"deckhand/volumemanager/internal/volume"
)

const (
	defaultTokenSeconds = 3600
	// maxSources bounds the objects and tokens that one refresh asks for.
	maxSources = 1024
)

// content gathers the files of one volume. If two sources have the same path, the later one wins.
type content struct {
	objects      volume.Objects
	certificates volume.Certificates
	name, dir    string // of the volume
	pod          *v1.Pod
	allocatable  func() v1.ResourceList
	reserve      func(size int64) error // fails if the volume may not grow to size

	size           int64 // of files, as [Quota] counts
	tooLarge       error // once set, no more files are added
	defaults       *v1.ProjectedVolumeSource
	files          files
	renewAt        time.Time // when the first token is due
	certificateErr error     // why a certificate's files are still the old ones
}

func (c *content) gather(ctx context.Context, projection *v1.ProjectedVolumeSource) error {
	if len(projection.Sources) > maxSources {
		return fmt.Errorf("it has %d sources, and the limit is %d", len(projection.Sources), maxSources)
	}
	c.defaults = projection
	configMaps := readonce.Wrap(func(name string) (*v1.ConfigMap, error) {
		return c.objects.ConfigMap(ctx, c.pod.UID, c.pod.Namespace, name)
	})
	secrets := readonce.Wrap(func(name string) (*v1.Secret, error) { return c.objects.Secret(ctx, c.pod.UID, c.pod.Namespace, name) })
	for i, source := range projection.Sources {
		var err error
		switch {
		case source.ConfigMap != nil:
			err = c.configMap(configMaps, source.ConfigMap)
		case source.Secret != nil:
			err = c.secret(secrets, source.Secret)
		case source.DownwardAPI != nil:
			err = c.downwardAPI(source.DownwardAPI.Items)
		case source.ServiceAccountToken != nil:
			err = c.token(ctx, source.ServiceAccountToken)
		case source.ClusterTrustBundle != nil:
			err = c.trustBundle(ctx, source.ClusterTrustBundle)
		case source.PodCertificate != nil:
			err = c.podCertificate(ctx, i, source.PodCertificate)
		}
		if err := cmp.Or(c.tooLarge, err); err != nil {
			return err
		}
	}
	return c.files.check()
}

func (c *content) add(path string, data []byte, mode *int32, user *int64) {
	if c.tooLarge != nil {
		return
	}
	c.size += sizeOf(path, data)
	c.tooLarge = c.reserve(c.size)
	bits := ptr.Deref(cmp.Or(mode, c.defaults.DefaultMode), v1.ProjectedVolumeSourceDefaultMode)
	c.files[filepath.Clean(path)] = file{data, fs.FileMode(bits) & fs.ModePerm, cmp.Or(user, c.defaults.DefaultUser)} //nolint:gosec // Masked.
}

func (c *content) configMap(get func(name string) (*v1.ConfigMap, error), source *v1.ConfigMapProjection) error {
	optional := ptr.Deref(source.Optional, false)
	object, err := get(source.Name)
	if optional && apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	data := map[string][]byte{}
	maps.Copy(data, object.BinaryData)
	for key, text := range object.Data {
		data[key] = []byte(text)
	}
	return c.keys(fmt.Sprintf("configmap %q", source.Name), data, source.Items, optional)
}

func (c *content) secret(get func(name string) (*v1.Secret, error), source *v1.SecretProjection) error {
	optional := ptr.Deref(source.Optional, false)
	object, err := get(source.Name)
	if optional && apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	return c.keys(fmt.Sprintf("secret %q", source.Name), object.Data, source.Items, optional)
}

func (c *content) keys(object string, data map[string][]byte, items []v1.KeyToPath, optional bool) error {
	if len(items) == 0 {
		for key, value := range data {
			c.add(key, value, nil, nil)
		}
	}
	for _, item := range items {
		if value, ok := data[item.Key]; ok {
			c.add(item.Path, value, item.Mode, item.User)
		} else if !optional {
			return fmt.Errorf("%s has no key %q; add the key, or mark the source optional", object, item.Key)
		}
	}
	return nil
}

func (c *content) downwardAPI(items []v1.DownwardAPIVolumeFile) error {
	for _, item := range items {
		var text string
		var err error
		if item.FieldRef != nil {
			text, err = downward.Field(c.pod, item.FieldRef.FieldPath)
		} else if item.ResourceFieldRef != nil {
			text, err = downward.Resource(c.pod, "", item.ResourceFieldRef, c.allocatable())
		}
		if err != nil {
			return fmt.Errorf("item %q: %w", item.Path, err)
		}
		c.add(item.Path, []byte(text), item.Mode, item.User)
		if c.tooLarge != nil {
			return c.tooLarge
		}
	}
	return nil
}

func (c *content) token(ctx context.Context, source *v1.ServiceAccountTokenProjection) error {
	token, renewAt, err := c.objects.Token(ctx, c.pod, source.Audience, ptr.Deref(source.ExpirationSeconds, defaultTokenSeconds))
	if err != nil {
		return err
	}
	if c.renewAt.IsZero() || renewAt.Before(c.renewAt) {
		c.renewAt = renewAt
	}
	c.addPrivate(source.Path, []byte(token.Token), source.User)
	return nil
}

// addPrivate adds a file that only the pod's users may read, wherever they are known.
func (c *content) addPrivate(path string, data []byte, user *int64) {
	var mode *int32
	user = cmp.Or(user, c.defaults.DefaultUser, commonUser(c.pod))
	if security := c.pod.Spec.SecurityContext; user != nil || (security != nil && security.FSGroup != nil) {
		mode = new(int32(0o600))
	}
	c.add(path, data, mode, user)
}

// commonUser returns the user that all init and app containers are set to run as, if there is one.
func commonUser(pod *v1.Pod) *int64 {
	var sole *int64
	for _, list := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			var user *int64
			if security := pod.Spec.SecurityContext; security != nil {
				user = security.RunAsUser
			}
			if security := list[i].SecurityContext; security != nil {
				user = cmp.Or(security.RunAsUser, user)
			}
			if user == nil || (sole != nil && *sole != *user) {
				return nil
			}
			sole = user
		}
	}
	return sole
}
