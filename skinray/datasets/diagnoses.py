"""The diagnosis vocabulary from which `class_names` infers what a class name means.

It covers the labels of the ISIC Archive (levels 1 to 5 and the challenges), HAM10000, PAD-UFES-20, Derm7pt, DDI and
Fitzpatrick17k, and common clinical abbreviations. Malignancy follows the ISIC Archive wherever it lists the diagnosis.

Terms are comma-separated. They match regardless of case, spacing, punctuation, accents, a plural "s" and British
spelling, so each is listed in one form only.
"""

from dataclasses import dataclass
from enum import StrEnum


class Malignancy(StrEnum):
    MALIGNANT = "malignant"
    BENIGN = "benign"
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Diagnosis:
    title: str
    malignancy: Malignancy
    synonyms: str = ""
    """Other names of exactly this diagnosis."""
    abbreviations: str = ""
    """Synonyms that count only as a whole class name, because they are ambiguous in a phrase ("5 mm")."""
    subtypes: str = ""
    """Narrower diagnoses."""
    parents: str = ""
    """Every wider diagnosis that this one counts as, nearest first, other than "malignant" and "benign"."""
    qualifiers: str = ""
    """For a benign diagnosis, the words that leave it benign, in addition to `BENIGN_QUALIFIERS`."""


_MALIGNANT_DIAGNOSES = (
    Diagnosis(
        "malignant",
        Malignancy.MALIGNANT,
        subtypes="""malignancy, malign, cancer, cancerous, non-melanoma skin cancer, nmsc, metastasis, metastases,
        lymphoma, leukemia, mycosis fungoides, sezary syndrome, ctcl, lymphomatoid papulosis, paget disease,
        pagets disease, kaposi, dfsp, atypical fibroxanthoma, afx, mcc, merkel cell proliferation,
        blastic plasmacytoid dendritic cell neoplasm, bowenoid papulosis, hemangioendothelioma, rhabdomyoscaroma,
        atypical intradermal smooth muscle tumor, lymphocytic proliferation b-cell, lymphocytic proliferations b-cell,
        lymphocytic proliferation t-cell, lymphocytic proliferations t-cell, ebv positive mucocutaneous ulcer,
        chronic active ebv infection, lymphoproliferative disease, lymphoproliferative disorder,
        panniculitis-like t-cell lymphoma, malignant mixed tumor""",
    ),
    Diagnosis("other malignant lesion", Malignancy.MALIGNANT, "mal_oth"),
    Diagnosis(
        "melanoma",
        Malignancy.MALIGNANT,
        "mel, malignant melanoma, malignant melanocytic proliferations (melanoma)",
        abbreviations="mm",
        subtypes="ssm, ssmm, alm, lmm, lentigo maligna melanoma, nevus-associated melanoma",
    ),
    Diagnosis(
        "melanoma in situ",
        Malignancy.MALIGNANT,
        "in situ melanoma, malignant melanoma in situ, mmis",
        abbreviations="mis",
        parents="melanoma",
    ),
    Diagnosis("lentigo maligna", Malignancy.MALIGNANT, abbreviations="lm", parents="melanoma in situ, melanoma"),
    Diagnosis(
        "basal cell carcinoma",
        Malignancy.MALIGNANT,
        "bcc, basal cell ca, basal cell cancer, basal cell epithelioma, basalioma, rodent ulcer",
        abbreviations="basal cell",
        subtypes="nbcc, sbcc, fibroepithelioma of pinkus",
    ),
    # ISIC 2019 divides the images of HAM10000's akiec between AK and SCC.
    Diagnosis(
        "actinic keratosis or intraepithelial carcinoma",
        Malignancy.MALIGNANT,
        "akiec, actinic keratoses and intraepithelial carcinoma, actinic keratoses and intraepithelial carcinomae",
    ),
    Diagnosis("squamous cell carcinoma or keratoacanthoma", Malignancy.MALIGNANT, "sccka"),
    Diagnosis(
        "squamous cell carcinoma",
        Malignancy.MALIGNANT,
        "scc, cscc, squamous cell ca, squamous cell cancer, squamous carcinoma",
        abbreviations="squamous cell",
        subtypes="verrucous carcinoma",
        parents="sccka, akiec",
    ),
    Diagnosis(
        "squamous cell carcinoma in situ",
        Malignancy.MALIGNANT,
        "scc in situ, in situ scc, in situ squamous cell carcinoma, sccis",
        parents="scc, akiec",
    ),
    Diagnosis(
        "Bowen's disease",
        Malignancy.MALIGNANT,
        "bowen, bowen disease, morbus bowen, intraepithelial carcinoma, intraepidermal carcinoma, iec",
        abbreviations="bod",
        subtypes="erythroplasia of queyrat",
        parents="scc in situ, scc, akiec",
    ),
    Diagnosis("keratoacanthoma", Malignancy.MALIGNANT, abbreviations="ka", parents="sccka, scc, akiec"),
)

_INDETERMINATE_DIAGNOSES = (
    # Indeterminate in the ISIC Archive, malignant in Fitzpatrick17k and benign in DDI: the user decides.
    Diagnosis(
        "actinic keratosis",
        Malignancy.UNKNOWN,
        "ak, ack, actinic keratoses, solar keratosis, solar keratoses, solar or actinic keratosis",
        parents="akiec",
    ),
    Diagnosis(
        "indeterminate",
        Malignancy.UNKNOWN,
        subtypes="""actinic cheilitis, solar cheilitis, atypical spitz, aimp, atypical melanocytic proliferation,
        atypical intraepithelial melanocytic proliferation, atypical melanocytic neoplasm, meltump, sampus,
        atypical pigmented spindle cell tumor, atypical proliferative nodule, spitz nevus atypical,
        nevus spitz atypical""",
    ),
)

_BENIGN_DIAGNOSES = (
    Diagnosis(
        "benign",
        Malignancy.BENIGN,
        subtypes="""non-malignant, not malignant, non-cancerous, normal skin, healthy skin,
        collision only benign proliferations, benign epidermal proliferation, benign adnexal epithelial proliferation,
        benign soft tissue proliferation, benign dermal, benign epidermal, benign melanocyte,
        flat melanotic pigmentations not melanocytic nevus, mast cell proliferation, langerhans cell proliferation,
        exogenous, hemorrhagic lesion,

        epidermal nevus, nevus sebaceus, nevus sebaceous, sebaceous nevus, nevus sebaceous of jadassohn,
        nevus comedonicus, nevus anemicus, lipomatous nevus, nevus lipomatosus, nevus lipomatosus superficialis,
        becker nevus, beckers nevus, nevus of ito, nevus of ota, mongolian spot, dermal melanocytosis, melanosis,
        lentigo, lentigines, lentigo simplex, ink-spot lentigo, ephelis, ephelides, freckle, melanotic macule,
        cafe au lait, cafe au lait macule, cafe au lait spot, cafe au lait macule or patch, hyperpigmentation,
        lentiginous melanocytic proliferation, pigmented epithelioid melanocytoma, melanoacanthoma,
        proliferative nodule in congenital melanocytic nevi without atypia,

        acantholytic acanthoma, clear cell acanthoma, large cell acanthoma, epidermolytic acanthoma,
        pilar sheath acanthoma, porokeratosis, actinic porokeratosis, porokeratosis actinic, porokeratosis of mibelli,
        inverted follicular keratosis, focal acral hyperkeratosis, warty dyskeratoma, prurigo nodularis,
        dermatosis papulosa nigra,

        apocrine tubular adenoma, cylindroma, cylindoma, cystadenoma, fibroadenoma, hidradenoma,
        hidradenoma papilliferum, hidradenoma apocrine predominantly with clear cells, mixed tumor, poroma,
        spiradenoma, supernumerary nipple, syringocystadenoma papilliferum, syringofibroadenoma, syringoma,
        chondroid syringoma, folliculosebaceous cystic hamartoma, panfolliculoma, pilomatricoma, pilomatrixoma,
        proliferating tricholemmal tumor, trichoblastoma, trichoepithelioma, trichofolliculoma, tricholemmoma,
        trichilemmoma, tumor of follicular infundibulum, fibrofolliculoma, fordyce spot, sebaceoma, sebaceous adenoma,
        sebaceous hyperplasia, sebaceous gland hyperplasia, trichodiscoma,

        lipoma, angiolipoma, fibrolipoma, lipoma spindle cell, lipoma pleomorphic, accessory tragus,
        extraskeletal chondroma, osteoma cutis, osteochondroma, osteochodroma, angiofibroma, fibrous papule, myxoma,
        nerve sheath myxoma, fibroepithelial polyp, acrochordon, skin tag, fibroma, fibroma pleomorphic,
        acquired digital fibrokeratoma, giant cell tumor of the tendon sheath, xanthogranuloma, xanthoma,
        verruciform xanthoma, non-langerhans histiocytosis, reticulohistiocytosis, rosai-dorfman disease, scar, keloid,
        angioleiomyoma, leiomyoma, dartoic muscle leiomyoma, piloleiomyoma, dermatomyofibroma, nodular fasciitis,
        smooth muscle hamartoma, myoepithelioma, granular cell tumor, granular cell tumor neural and s100 positive,
        granular cell tumor non-neural and s100 negative, neurofibroma, neuroma, neuroma palisaded and encapsulated,
        perineurioma, schwannoma, neurothekeoma, acroangiodermatitis of mali, glomangiomyoma, glomus tumor,
        angiolymphoid hyperplasia with eosinophilia, reactive lymphoid hyperplasia, lymphocytic infiltration,

        cyst, comedo, dilated pore, milium, milia, steatocystoma, epidermal keratinous, infundibular keratinous,
        epidermal sebaceous, infundibular sebaceous, foreign body granuloma, tattoo, hematoma,
        dermal and subcutaneous hemorhage, erdheim chester disease, indeterminate cell histiocytosis,
        langerhans cell histiocytosis, mixed langerhans cell histiocytosis and erdheim chester disease, mastocytoma,
        mastocytosis, mastocytosis diffuse cutaenous, telangiectasia macularis eruptiva perstans""",
        qualifiers="""apocrine, eccrine, follicular, sebaceous, adipocytic, cartilagenous and ossifying,
        fibro-histiocytic, muscle tissue or myofibroblastic, myoepithelial, neural, vascular, poroid, desmoplastic,
        facial, penile, periungual, sclerotic, hypertrophic, juvenile, plexiform, traumatic, cellular, epidermal,
        epidermoid, infundibular, keratinous, digital, mucous, myxoid, pilar, trichilemmal, isthmic-catagen, inclusion,
        diffuse, multifocal, solitary, unifocal, maculopapular, disseminated, superficial, labial, surgical""",
    ),
    Diagnosis("other benign lesion", Malignancy.BENIGN, "ben_oth, benign other, other benign"),
    Diagnosis("benign melanocytic proliferations", Malignancy.BENIGN),
    Diagnosis(
        "nevus",
        Malignancy.BENIGN,
        "nv, nev, nevi, melanocytic nevus, melanocytic nevi, nevocytic nevus, mole",
        subtypes="idn, spindle cell nevus of reed",
        parents="benign melanocytic proliferations",
        qualifiers="""melanocytic, blue, clark, reed, spitz, dysplastic, atypical, typical, mild, mildly, compound,
        junctional, dermal, intradermal, congenital, combined, recurrent, persistent, halo, sutton, spilus, meyerson,
        miescher, unna, lentiginous, agminated, balloon cell, bap-1 deficient, deep penetrating, cellular, epithelioid,
        plaque, sclerosing, papillomatous, of special anatomic site, by history, by histopathological pattern,
        by history and histopathological pattern""",
    ),
    Diagnosis(
        "benign keratosis",
        Malignancy.BENIGN,
        "bkl, benign keratoses, benign keratosis-like lesion, pigmented benign keratosis",
    ),
    Diagnosis(
        "seborrheic keratosis",
        Malignancy.BENIGN,
        """sek, sk, seb k, seb ker, seb keratosis, seborrheic keratoses, seborrheic wart, verruca seborrheica,
        basal cell papilloma""",
        parents="bkl",
        qualifiers="clonal",
    ),
    Diagnosis("solar lentigo", Malignancy.BENIGN, "solar lentigines, actinic lentigo, lentigo solaris", parents="bkl"),
    Diagnosis("lichenoid keratosis", Malignancy.BENIGN, "lichen planus-like keratosis, lplk", parents="bkl"),
    Diagnosis(
        "dermatofibroma",
        Malignancy.BENIGN,
        "df",
        qualifiers="aneurysmal, atypical, cellular, epithelioid, hemosiderotic",
    ),
    Diagnosis(
        "vascular lesion",
        Malignancy.BENIGN,
        "vasc",
        subtypes="""angioma, hemangioma, angiokeratoma, lymphangioma, glomangioma, pyogenic granuloma,
        granuloma pyogenic, hemorrhage, venous lake, vascular spider, spider nevus, telangiectasia, telangiectases,
        port wine stain, venous malformation, arteriovenous malformation, vascular malformation,
        other vascular or lymphatic malformation or hamartoma""",
        qualifiers="""cherry, hobnail, infantile, tufted, elastotic, glomeruloid, verrucous, congenital, noninvoluting,
        rapidly involuting, arteriovenous, capillary, spider, deep, superficial, subcorneal and intracorneal""",
    ),
    Diagnosis(
        "non-neoplastic",
        Malignancy.BENIGN,
        subtypes="""genodermatoses, acrodermatitis enteropathica, dariers disease, ehlers danlos syndrome,
        epidermolysis bullosa, hailey hailey disease, ichthyosis vulgaris, incontinentia pigmenti, neurofibromatosis,
        tuberous sclerosis, xeroderma pigmentosum, abrasions ulcerations and physical injuries""",
    ),
    Diagnosis(
        "inflammatory or infectious disease",
        Malignancy.BENIGN,
        "inflammatory or infectious",
        abbreviations="inf, inflammatory",
        subtypes="""abscess, acanthosis nigricans, acne, acquired autoimmune bullous disease herpes gestationis,
        aplasia cutis, behcets disease, calcinosis cutis, cheilitis, coccidioidomycosis, condyloma acuminatum,
        condyloma accuminatum, dermatitis, dermatomyositis, drug eruption, drug induced pigmentary change, eczema,
        erythema annulare centrifugum, erythema annulare centrifigum, erythema elevatum diutinum, erythema multiforme,
        erythema nodosum, fixed eruption, folliculitis, graft vs host disease, granuloma annulare, hidradenitis,
        keratosis pilaris, lichen amyloidosis, lichen planus, lichen simplex, livedo reticularis, lupus erythematosus,
        lupus subacute, lyme disease, molluscum, molluscum contagiosum, morphea, mucinosis, myiasis,
        necrobiosis lipoidica, nematode infection, neurodermatitis, neurotic excoriation, neutrophilic dermatoses,
        onychomycosis, papilomatosis confluentes and reticulate, paronychia, pediculosis, pediculosis lids,
        photodermatoses, pityriasis lichenoides chronica, pityriasis rosea, pityriasis rubra pilaris, porphyria,
        psoriasis, rhinophyma, rosacea, sarcoidosis, scabies, scleroderma, scleromyxedema, stasis edema,
        stevens johnson syndrome, striae, sun damaged skin, tick bite, tinea, tinea pedis, tinea corporis, tungiasis,
        urticaria, urticaria pigmentosa, verruca, vitiligo, wart""",
        parents="non-neoplastic",
        qualifiers="""vulgaris, cystic, allergic, contact, atopic, dyshidrotic, factitial, perioral, seborrheic,
        spongiotic, pustular, viral, plantar""",
    ),
)

DIAGNOSES = (*_MALIGNANT_DIAGNOSES, *_INDETERMINATE_DIAGNOSES, *_BENIGN_DIAGNOSES)

# Words that leave any benign diagnosis benign.
BENIGN_QUALIFIERS = """nos, not otherwise specified, or, and, /, type, lesion, skin, cutaneous, common, acquired,
    pigmented, non-pigmented, irritated, inflamed, acral, mucosal, subungual"""

# Words that negate a diagnosis, or say that it is not established.
HEDGES = """no, non, not, nor, neither, cannot, without, w/o, neg, negative, absent, free, false, except, excluding,
    exclude, excluded, other than, or other, rule, ruled, r/o, ro, vs, versus, ddx, differential, query, maybe,
    suspect, suspected, suspicious, suspicion, susp, concern, concerning, suggestive, presumed, possible, possibly,
    poss, probable, probably, prob, likely, unlikely, favor, favored, doubtful, questionable, uncertain, unsure,
    unknown, unconfirmed, equivocal, borderline, potential, pre, precursor, pseudo, history, hx, h/o, previous, prior,
    risk, screening, mimic, mimicker, mimicking, simulant, simulator, simulating, look-alike, ?, !, ~, ≠, ¬"""

# Phrases that contain a hedge but leave the diagnosis established.
NEUTRAL_PHRASES = """non-invasive, non-ulcerated, non-hematological, non-hodgkin, unknown primary,
    unknown or other histiogenesis"""

# Words by which a malignant diagnosis refers to a benign one: "melanoma arising in a nevus".
ASSOCIATIONS = "arising, associated, association, originating, resembling, with, within, in, on, from, ex"
