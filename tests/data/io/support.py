from recmodels.data.io.reading import read


def rows(source, **options):
    return read(source, **options).to_frame().to_numpy(dtype=object).tolist()
