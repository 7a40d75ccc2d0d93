package kubeletstate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"deckhand/agent/internal/runtime/pullrecords"
	"deckhand/internal/atomicfile"
	"deckhand/internal/rmtree"
)

// pullsVersion is the one that 1.34 writes, and later releases still read. The fields are those of v1beta1.
const pullsVersion = "kubelet.config.k8s.io/v1alpha1"

// The kubelet keeps a file for each image that it has pulled, and one for each pull under way.
func pullsDir(rootDir, state string) string { return filepath.Join(rootDir, "image_manager", state) }

func pullsPath(rootDir, state, key string) string {
	return filepath.Join(pullsDir(rootDir, state), "sha256-"+digest([]byte(key)))
}

func readJSON[T any](path string) (value T, err error) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &value)
		if err != nil {
			err = fmt.Errorf("%s: %w", path, err)
		}
	}
	return value, err
}

func readAll[T any](dir string) (all []T, _ error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "sha256-") || strings.Contains(entry.Name(), ".") {
			continue
		}
		value, problem := readJSON[T](filepath.Join(dir, entry.Name()))
		err = errors.Join(err, problem)
		if problem == nil {
			all = append(all, value)
		}
	}
	return all, err
}

// ReadPulls returns with whose credentials the kubelet has pulled images, and an
// error for the files that cannot be read. The kubelet's hashes of credentials are not returned.
func ReadPulls(rootDir string) (contents pullrecords.Contents, _ error) {
	records, recordsErr := readAll[kubeletv1beta1.ImagePulledRecord](pullsDir(rootDir, "pulled"))
	for _, theirs := range records {
		record := pullrecords.Record{Image: theirs.ImageRef, Repositories: map[string]pullrecords.Access{}}
		for repository, credentials := range theirs.CredentialMapping {
			access := pullrecords.Access{Everyone: credentials.NodePodsAccessible}
			for _, s := range credentials.KubernetesSecrets {
				access.Secrets = append(access.Secrets, pullrecords.Owner{UID: types.UID(s.UID), Namespace: s.Namespace, Name: s.Name})
			}
			for _, a := range credentials.KubernetesServiceAccounts {
				access.Accounts = append(access.Accounts, pullrecords.Owner{UID: types.UID(a.UID), Namespace: a.Namespace, Name: a.Name})
			}
			record.Repositories[repository] = access
		}
		contents.Records = append(contents.Records, record)
	}
	intents, intentsErr := readAll[kubeletv1beta1.ImagePullIntent](pullsDir(rootDir, "pulling"))
	for _, intent := range intents {
		contents.Intents = append(contents.Intents, pullrecords.Intent{Image: intent.Image})
	}
	return contents, errors.Join(recordsErr, intentsErr)
}

// DropPullIntents removes the kubelet's records of pulls under way, once their outcome is on record.
func DropPullIntents(rootDir string) error { return rmtree.Remove(pullsDir(rootDir, "pulling")) }

// WritePulls adds Deckhand's records to the kubelet's, which would otherwise take
// the images for preloaded ones and give them to every pod. The records of images that
// were preloaded are left out: the kubelet's format cannot say so, and both the kubelet
// and the agent's next start would take those images for pulled ones.
func WritePulls(rootDir string, contents pullrecords.Contents) (err error) {
	for _, record := range contents.Records {
		if record.Preloaded {
			continue
		}
		path := pullsPath(rootDir, "pulled", record.Image)
		theirs, _ := readJSON[kubeletv1beta1.ImagePulledRecord](path) // One that is missing or damaged is replaced.
		theirs.TypeMeta = metav1.TypeMeta{APIVersion: pullsVersion, Kind: "ImagePulledRecord"}
		theirs.ImageRef, theirs.LastUpdatedTime = record.Image, metav1.Now()
		if theirs.CredentialMapping == nil {
			theirs.CredentialMapping = map[string]kubeletv1beta1.ImagePullCredentials{}
		}
		for repository, access := range record.Repositories {
			theirs.CredentialMapping[repository] = withAccess(theirs.CredentialMapping[repository], access)
		}
		err = errors.Join(err, writeJSON(path, theirs))
	}
	for _, intent := range contents.Intents {
		err = errors.Join(err, writeJSON(pullsPath(rootDir, "pulling", intent.Image), kubeletv1beta1.ImagePullIntent{
			TypeMeta: metav1.TypeMeta{APIVersion: pullsVersion, Kind: "ImagePullIntent"}, Image: intent.Image}))
	}
	return err
}

func withAccess(theirs kubeletv1beta1.ImagePullCredentials, access pullrecords.Access) kubeletv1beta1.ImagePullCredentials {
	if theirs.NodePodsAccessible || access.Everyone {
		return kubeletv1beta1.ImagePullCredentials{NodePodsAccessible: true}
	}
	for _, h := range access.Secrets {
		// It knows the Secret by its UID, and then puts its own hash in place of this one.
		secret := kubeletv1beta1.ImagePullSecret{UID: string(h.UID), Namespace: h.Namespace, Name: h.Name, CredentialHash: h.Digest}
		if !slices.ContainsFunc(theirs.KubernetesSecrets, func(s kubeletv1beta1.ImagePullSecret) bool {
			return h.Is(pullrecords.Owner{UID: types.UID(s.UID), Namespace: s.Namespace, Name: s.Name})
		}) {
			theirs.KubernetesSecrets = append(theirs.KubernetesSecrets, secret)
		}
	}
	for _, h := range access.Accounts {
		account := kubeletv1beta1.ImagePullServiceAccount{UID: string(h.UID), Namespace: h.Namespace, Name: h.Name}
		if !slices.Contains(theirs.KubernetesServiceAccounts, account) {
			theirs.KubernetesServiceAccounts = append(theirs.KubernetesServiceAccounts, account)
		}
	}
	return theirs
}

func writeJSON[T any](path string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), atomicfile.Write(path, data, 0o600))
}
