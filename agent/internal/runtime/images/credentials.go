package images

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/runtime/pullrecords"
)

// Credentials finds the logins for a registry, as the kubelet's credentialprovider
// package does. No error or log line of this package holds any part of a login.
type Credentials struct {
	Secrets interface {
		Secret(ctx context.Context, pod types.UID, namespace, name string) (*v1.Secret, error)
	}
	Events interface {
		Event(about runtime.Object, eventType, reason, message string)
	}
	// Files are the node's own Docker configuration files; see [DockerConfigFiles]. The
	// first that holds any login serves every pod.
	Files     []string
	Providers []*Provider
}

// DockerConfigFiles returns where the kubelet looks for a node's logins, in order.
func DockerConfigFiles(rootDir, home string) []string {
	var files []string
	for _, dir := range []string{rootDir, ".", filepath.Join(home, ".docker"), "/.docker"} {
		files = append(files, filepath.Join(dir, "config.json"))
	}
	for _, dir := range []string{rootDir, ".", home, "/"} {
		files = append(files, filepath.Join(dir, ".dockercfg"))
	}
	return files
}

// A Login is one set of registry credentials to try.
type Login struct {
	*cri.AuthConfig
	// Source says where it came from, for the pull records.
	Source pullrecords.Credential
}

// A keyring holds logins by the registry, and optional path, that they are for.
type keyring map[string]login

type login struct {
	Username      string `json:"username"`
	Password      string `json:"password"`
	Auth          string `json:"auth"`
	IdentityToken string `json:"identitytoken"`
	RegistryToken string `json:"registrytoken"`
}

// For returns the logins to try for a repository: the pod's, the node's, and then those
// of credential providers. A source that fails is reported and skipped. The error names
// the providers that failed, since that may be why the pull then fails.
func (c *Credentials) For(ctx context.Context, pod *v1.Pod, repository string) (logins []Login, providersErr error) {
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name == "" {
			continue
		}
		ring, secret, err := c.fromSecret(ctx, pod, ref.Name)
		if err != nil && ctx.Err() == nil {
			c.Events.Event(pod, v1.EventTypeWarning, "FailedToRetrieveImagePullSecret",
				fmt.Sprintf("Unable to use image pull secret %s, so the pull may not succeed: %v", ref.Name, err))
		}
		logins = append(logins, ring.matching(repository, pullrecords.Credential{Secret: secret})...)
	}
	ring, err := c.fromNode()
	if err != nil {
		klog.FromContext(ctx).Error(err, "Passing over a file of the node's registry logins")
	}
	logins = append(logins, ring.matching(repository, pullrecords.Credential{})...)
	for _, provider := range c.Providers {
		ring, account, err := provider.provide(ctx, pod, repository)
		if err != nil {
			klog.FromContext(ctx).Error(err, "Image credential provider failed", "provider", provider.config.Name, "image", repository)
			providersErr = errors.Join(providersErr, fmt.Errorf("credential provider %s failed: %w", provider.config.Name, err))
		}
		logins = append(logins, ring.matching(repository, pullrecords.Credential{Account: account})...)
	}
	return logins, providersErr
}

func (c *Credentials) fromSecret(ctx context.Context, pod *v1.Pod, name string) (ring keyring, _ *pullrecords.Owner, err error) {
	secret, err := c.Secrets.Secret(ctx, pod.UID, pod.Namespace, name)
	switch {
	case err != nil:
		return nil, nil, err
	case secret.Type == v1.SecretTypeDockerConfigJson:
		ring, err = parseKeyring(secret.Data[v1.DockerConfigJsonKey], false)
	case secret.Type == v1.SecretTypeDockercfg:
		ring, err = parseKeyring(secret.Data[v1.DockerConfigKey], true)
	default:
		err = fmt.Errorf("its type is %s; use %s", secret.Type, v1.SecretTypeDockerConfigJson)
	}
	return ring, &pullrecords.Owner{UID: secret.UID, Namespace: pod.Namespace, Name: name}, err
}

// fromNode returns the logins of the first file that has any, and the errors of the
// files before it.
func (c *Credentials) fromNode() (_ keyring, skipped error) {
	for _, file := range c.Files {
		data, err := os.ReadFile(file)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		var ring keyring
		if err == nil {
			ring, err = parseKeyring(data, filepath.Base(file) == ".dockercfg")
		}
		if err != nil {
			skipped = errors.Join(skipped, fmt.Errorf("%s: %w", file, err))
		} else if len(ring) > 0 {
			return ring, skipped
		}
	}
	return nil, skipped
}

// parseKeyring reads Docker's config.json, or its older form with no "auths" level.
func parseKeyring(data []byte, legacy bool) (keyring, error) {
	var file struct {
		Auths keyring `json:"auths"`
	}
	data = []byte(strings.TrimPrefix(string(data), "\ufeff"))
	var err error
	if legacy {
		err = json.Unmarshal(data, &file.Auths)
	} else {
		err = json.Unmarshal(data, &file)
	}
	if err != nil { // The decoder's own error may quote the text.
		return nil, errors.New("it is not JSON in Docker's format; make it with docker login or kubectl create secret docker-registry")
	}
	for key, entry := range file.Auths {
		if entry.Auth == "" {
			continue
		}
		pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(entry.Auth), "="))
		var whole bool
		entry.Username, entry.Password, whole = strings.Cut(string(pair), ":")
		if err != nil || !whole {
			return nil, fmt.Errorf("auth of %q is not the base64 of USER:PASSWORD", key)
		}
		file.Auths[key] = entry
	}
	return file.Auths, nil
}

// matching returns the logins for a repository, the most specific first.
func (k keyring) matching(repository string, source pullrecords.Credential) []Login {
	keys := slices.DeleteFunc(slices.Collect(maps.Keys(k)), func(key string) bool { return !matches(key, repository) })
	slices.SortFunc(keys, func(a, b string) int {
		return cmp.Or(cmp.Compare(withoutScheme(b), withoutScheme(a)), cmp.Compare(a, b))
	})
	var logins []Login
	for _, key := range keys {
		l := k[key]
		source.Login = fmt.Appendf(nil, "%q", []string{l.Username, l.Password, l.IdentityToken, l.RegistryToken})
		logins = append(logins, Login{&cri.AuthConfig{Username: l.Username, Password: l.Password, IdentityToken: l.IdentityToken, RegistryToken: l.RegistryToken}, source})
	}
	return logins
}

func withoutScheme(key string) string {
	return strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://")
}

// matches reports whether a key covers a repository: the ports are equal, each
// label of the host matches a glob, and the key's path is a prefix.
func matches(key, repository string) bool {
	pattern, patternErr := url.Parse("https://" + withoutScheme(key))
	target, targetErr := url.Parse("https://" + repository)
	if patternErr != nil || targetErr != nil || pattern.Port() != target.Port() {
		return false
	}
	prefix := pattern.Path
	if strings.HasPrefix(prefix, "/v1/") || strings.HasPrefix(prefix, "/v2/") { // The API's version, not a repository.
		prefix = prefix[len("/v1"):]
	}
	host := pattern.Hostname()
	if host == "index.docker.io" {
		host = "docker.io"
	}
	return strings.HasPrefix(target.Path, prefix) && slices.EqualFunc(strings.Split(host, "."), strings.Split(target.Hostname(), "."),
		func(glob, label string) bool {
			matched, _ := path.Match(glob, label) // A malformed glob matches nothing.
			return matched
		})
}
