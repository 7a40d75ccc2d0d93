package pullrecords

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/distribution/reference"
	"k8s.io/apimachinery/pkg/types"
)

// maxOwners bounds each list in a record. The oldest owner is dropped, and has to pull again.
const maxOwners = 100

// A Record says which credentials may use one image. Its JSON is a stored format.
type Record struct {
	Image string `json:"image"` // its id
	Salt  string `json:"salt"`
	// Preloaded means that the image was on the node before any pod pulled it.
	Preloaded bool `json:"preloaded,omitempty"`
	// Repositories are as pods wrote them, without tag or digest.
	Repositories map[string]Access `json:"repositories,omitempty"`
}

// Access is who has pulled an image from one repository.
type Access struct {
	// Everyone means that it took no login, or one that all of the node's pods have.
	Everyone bool    `json:"everyone,omitempty"`
	Secrets  []Owner `json:"secrets,omitempty"`
	Accounts []Owner `json:"accounts,omitempty"`
}

// An Owner is the Secret or service account that a credential belongs to.
type Owner struct {
	UID       types.UID `json:"uid"`
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	// Digest, for a Secret, is a salted hash of its login. It matches a copy in another Secret.
	Digest string `json:"digest,omitempty"`
}

// Is reports whether two owners are the same object.
func (o Owner) Is(other Owner) bool {
	return o.UID == other.UID && o.Namespace == other.Namespace && o.Name == other.Name
}

// A Credential says where a login came from. With neither owner it is the node's login, or none.
type Credential struct {
	Secret, Account *Owner
	Login           []byte // the Secret's; never stored
}

// Repository returns an image's name without tag or digest.
func Repository(image string) string {
	image, _, _ = strings.Cut(image, "@")
	if colon := strings.LastIndex(image, ":"); colon > strings.LastIndex(image, "/") {
		return image[:colon]
	}
	return image
}

func sameRepository(a, b string) bool {
	first, firstErr := reference.ParseNormalizedNamed(a)
	second, secondErr := reference.ParseNormalizedNamed(b)
	return firstErr == nil && secondErr == nil && first.Name() == second.Name()
}

// access returns the access that a pull with a credential proves.
func (r Record) access(credential Credential) Access {
	switch {
	case credential.Secret != nil:
		digest := hmac.New(sha256.New, []byte(r.Salt))
		owner := *credential.Secret
		digest.Write(credential.Login)
		owner.Digest = hex.EncodeToString(digest.Sum(nil))
		return Access{Secrets: []Owner{owner}}
	case credential.Account != nil:
		return Access{Accounts: []Owner{*credential.Account}}
	}
	return Access{Everyone: true}
}

func (r Record) allow(repository string, credential Credential) {
	r.Repositories[repository] = r.Repositories[repository].With(r.access(credential))
}

// allows reports whether a credential may use the image under a repository's name.
func (r Record) allows(repository string, credential Credential) bool {
	presented := r.access(credential)
	among := func(known, offered []Owner) bool {
		return len(offered) > 0 && slices.ContainsFunc(known, func(o Owner) bool {
			return o.Is(offered[0]) || o.Digest != "" && o.Digest == offered[0].Digest
		})
	}
	for name, known := range r.Repositories {
		if sameRepository(name, repository) && (known.Everyone || among(known.Secrets, presented.Secrets) || among(known.Accounts, presented.Accounts)) {
			return true
		}
	}
	return false
}

// With returns the union of two accesses.
func (a Access) With(more Access) Access {
	if a.Everyone || more.Everyone {
		return Access{Everyone: true}
	}
	return Access{Secrets: withOwners(a.Secrets, more.Secrets), Accounts: withOwners(a.Accounts, more.Accounts)}
}

func withOwners(all, more []Owner) []Owner {
	all = slices.Clone(all)
	for _, owner := range more {
		if i := slices.IndexFunc(all, owner.Is); i < 0 {
			all = append(all, owner)
		} else if owner.Digest != "" {
			all[i] = owner
		}
	}
	return all[max(len(all)-maxOwners, 0):]
}
